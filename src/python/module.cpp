// graft._core: the public C++ API, one to one. The build generates its type stub.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdint>
#include <span>

#include "checkpoint/module_names.h"
#include "gil.h"
#include "graft/engine.h"

namespace graft {

void bind_gguf(nanobind::module_& module);        // in gguf.cpp
void bind_inspection(nanobind::module_& module);  // in inspect.cpp

namespace {

namespace nb = nanobind;
using namespace nb::literals;

// Python holds an adapter through this, so that the engine's own handles own no Python object and
// can be dropped without the GIL.
struct AdapterHandle {
  std::shared_ptr<const Adapter> adapter;
};

// Likewise for an image.
struct ImageHandle {
  std::shared_ptr<const Image> image;
};

// Likewise for sampling parameters that requests share.
struct SamplingHandle {
  std::shared_ptr<const SamplingParams> params;
};

// The memory of a bytes-like object. It must end under the GIL.
class BytesView {
 public:
  explicit BytesView(nb::handle object) {
    if (PyObject_GetBuffer(object.ptr(), &buffer_, PyBUF_SIMPLE) != 0) throw nb::python_error();
  }
  BytesView(const BytesView&) = delete;
  BytesView& operator=(const BytesView&) = delete;
  ~BytesView() { PyBuffer_Release(&buffer_); }

  [[nodiscard]] std::span<const std::uint8_t> bytes() const {
    return {static_cast<const std::uint8_t*>(buffer_.buf), static_cast<std::size_t>(buffer_.len)};
  }

 private:
  Py_buffer buffer_{};
};

void bind_errors(nb::module_& module) {
  const nb::exception<Error> base(module, "GraftError");
  const nb::exception<OptionError> option(module, "OptionError", base);
  const nb::exception<CheckpointError> checkpoint(module, "CheckpointError", base);
  const nb::exception<AdapterError> adapter(module, "AdapterError", base);
  const nb::exception<RequestError> request(module, "RequestError", base);
  const nb::exception<EngineStoppedError> stopped(module, "EngineStoppedError", base);
}

// OPTION_HELP lists every option, so that the Python package can supply each or fail.
void bind_options(nb::module_& module) {
  nb::class_<EngineOptions> options(module, "EngineOptions");
  options.def(nb::init<>());
  nb::dict help_by_name;
#define GRAFT_OPTION(Type, name, default_value, help) \
  options.def_rw(#name, &EngineOptions::name, help);  \
  help_by_name[#name] = help;
#include "graft/engine_options.inc"
#undef GRAFT_OPTION
  module.attr("OPTION_HELP") = help_by_name;
}

void bind_pooling(nb::module_& module) {
  nb::enum_<Task>(module, "Task")
      .value("GENERATE", Task::kGenerate)
      .value("EMBED", Task::kEmbed)
      .value("CLASSIFY", Task::kClassify)
      .value("TOKEN_EMBED", Task::kTokenEmbed)
      .value("TOKEN_CLASSIFY", Task::kTokenClassify);

  nb::class_<PoolingParams>(module, "PoolingParams")
      .def(nb::init<>())
      .def_rw("dimensions", &PoolingParams::dimensions, nb::arg().none())
      .def_rw("use_activation", &PoolingParams::use_activation, nb::arg().none())
      .def_rw("num_skipped_tokens", &PoolingParams::num_skipped_tokens);

  nb::class_<PoolingInfo>(module, "PoolingInfo")
      .def_ro("embedding_size", &PoolingInfo::embedding_size)
      .def_ro("token_embedding_size", &PoolingInfo::token_embedding_size)
      .def_ro("matryoshka_dimensions", &PoolingInfo::matryoshka_dimensions)
      .def_ro("modes", &PoolingInfo::modes)
      .def_ro("normalizes", &PoolingInfo::normalizes)
      .def_ro("labels", &PoolingInfo::labels)
      .def_ro("activation", &PoolingInfo::activation)
      .def_ro("prompts", &PoolingInfo::prompts)
      .def_ro("default_prompt_name", &PoolingInfo::default_prompt_name)
      .def_ro("includes_prompt", &PoolingInfo::includes_prompt)
      .def_ro("do_lower_case", &PoolingInfo::do_lower_case)
      .def_ro("is_bidirectional", &PoolingInfo::is_bidirectional)
      .def_ro("num_token_types", &PoolingInfo::num_token_types);
}

void bind_status(nb::module_& module) {
  nb::class_<EngineInfo>(module, "EngineInfo")
      .def_ro("model_type", &EngineInfo::model_type)
      .def_ro("vocab_size", &EngineInfo::vocab_size)
      .def_ro("max_model_len", &EngineInfo::max_model_len)
      .def_ro("eos_token_ids", &EngineInfo::eos_token_ids)
      .def_ro("instruction_set", &EngineInfo::instruction_set)
      .def_ro("num_threads", &EngineInfo::num_threads)
      .def_ro("weight_bytes", &EngineInfo::weight_bytes)
      .def_ro("kv_cache_bytes", &EngineInfo::kv_cache_bytes)
      .def_ro("block_size", &EngineInfo::block_size)
      .def_ro("num_blocks", &EngineInfo::num_blocks)
      .def_ro("num_replicas", &EngineInfo::num_replicas)
      .def_ro("num_gpus", &EngineInfo::num_gpus)
      .def_ro("notes", &EngineInfo::notes)
      .def_ro("warnings", &EngineInfo::warnings)
      .def_ro("may_be_rescaled", &EngineInfo::may_be_rescaled)
      .def_ro("is_awq", &EngineInfo::is_awq)
      .def_ro("fingerprint", &EngineInfo::fingerprint)
      .def_ro("image_tokens", &EngineInfo::image_tokens)
      .def_ro("device", &EngineInfo::device)
      .def_ro("gpu_name", &EngineInfo::gpu_name)
      .def_ro("max_num_batched_tokens", &EngineInfo::max_num_batched_tokens)
      .def_ro("lora_memory_bytes", &EngineInfo::lora_memory_bytes)
      .def_ro("tasks", &EngineInfo::tasks)
      .def_ro("pooling", &EngineInfo::pooling);

  nb::class_<EngineStats>(module, "EngineStats")
      .def_ro("num_running", &EngineStats::num_running)
      .def_ro("num_waiting", &EngineStats::num_waiting)
      .def_ro("num_used_blocks", &EngineStats::num_used_blocks)
      .def_ro("num_steps", &EngineStats::num_steps)
      .def_ro("num_computed_tokens", &EngineStats::num_computed_tokens)
      .def_ro("num_generated_tokens", &EngineStats::num_generated_tokens)
      .def_ro("num_preemptions", &EngineStats::num_preemptions)
      .def_ro("num_prefix_queries", &EngineStats::num_prefix_queries)
      .def_ro("num_prefix_hits", &EngineStats::num_prefix_hits)
      .def_ro("replica_failures", &EngineStats::replica_failures)
      .def_ro("num_retried_requests", &EngineStats::num_retried_requests)
      .def_ro("num_gathers", &EngineStats::num_gathers)
      .def_ro("num_gathered_bytes", &EngineStats::num_gathered_bytes)
      .def_ro("num_drafts", &EngineStats::num_drafts)
      .def_ro("num_draft_tokens", &EngineStats::num_draft_tokens)
      .def_ro("num_accepted_tokens_per_position", &EngineStats::num_accepted_tokens_per_position)
      .def_ro("step_seconds_so_far", &EngineStats::step_seconds_so_far);
}

void bind_adapter(nb::module_& module) {
  const auto from_info = [](auto member) {
    return [member](const AdapterHandle& handle) { return handle.adapter->info().*member; };
  };
  nb::class_<AdapterHandle>(module, "Adapter")
      .def_prop_ro("rank", from_info(&AdapterInfo::rank))
      .def_prop_ro("num_modules", from_info(&AdapterInfo::num_modules))
      .def_prop_ro("size_bytes", from_info(&AdapterInfo::size_bytes))
      .def_prop_ro("warnings", from_info(&AdapterInfo::warnings))
      .def_prop_ro("digest", from_info(&AdapterInfo::digest))
      .def_prop_ro("base_model_name", from_info(&AdapterInfo::base_model_name))
      .def_prop_ro("vocab_size", from_info(&AdapterInfo::vocab_size))
      .def_prop_ro("num_labels", from_info(&AdapterInfo::num_labels))
      .def_prop_ro("is_moved", from_info(&AdapterInfo::is_moved))
      .def_prop_ro("rebase_note", from_info(&AdapterInfo::rebase_note))
      .def_prop_ro("version", from_info(&AdapterInfo::version))
      .def_prop_ro("tasks", from_info(&AdapterInfo::tasks))
      .def_prop_ro("pooling", from_info(&AdapterInfo::pooling));
}

void bind_images(nb::module_& module) {
  nb::class_<ImageTokens>(module, "ImageTokens")
      .def_ro("marker", &ImageTokens::marker)
      .def_ro("feature_token", &ImageTokens::feature_token)
      .def_ro("feature_token_id", &ImageTokens::feature_token_id)
      .def_ro("placeholder", &ImageTokens::placeholder);

  nb::class_<ImageHandle>(module, "Image")
      .def_prop_ro("text", [](const ImageHandle& handle) { return handle.image->info().text; })
      .def_prop_ro("num_tokens",
                   [](const ImageHandle& handle) { return handle.image->info().num_tokens; });
}

void bind_scales(nb::module_& module) {
  nb::class_<OriginalPart>(module, "OriginalPart")
      .def_ro("module", &OriginalPart::module)
      .def_ro("num_rows", &OriginalPart::num_rows)
      .def_ro("fused_is_transposed", &OriginalPart::fused_is_transposed);
  module.def("common_name", common_name, "module"_a);

  nb::enum_<ChannelScales::Verdict>(module, "ScalesVerdict")
      .value("RESCALED", ChannelScales::Verdict::kRescaled)
      .value("UNCHANGED", ChannelScales::Verdict::kUnchanged)
      .value("OTHER_MODEL", ChannelScales::Verdict::kOtherModel);

  nb::class_<ChannelScales>(module, "ChannelScales")
      .def_ro("verdict", &ChannelScales::verdict)
      .def_ro("summary", &ChannelScales::summary)
      .def("save", &ChannelScales::save, "file"_a, ReleaseGil());
}

void bind_requests(nb::module_& module) {
  nb::class_<SamplingParams>(module, "SamplingParams")
      .def(nb::init<>())
      .def_rw("max_tokens", &SamplingParams::max_tokens)
      .def_rw("min_tokens", &SamplingParams::min_tokens)
      .def_rw("temperature", &SamplingParams::temperature)
      .def_rw("top_k", &SamplingParams::top_k)
      .def_rw("top_p", &SamplingParams::top_p)
      .def_rw("min_p", &SamplingParams::min_p)
      .def_rw("repetition_penalty", &SamplingParams::repetition_penalty)
      .def_rw("frequency_penalty", &SamplingParams::frequency_penalty)
      .def_rw("presence_penalty", &SamplingParams::presence_penalty)
      .def_rw("seed", &SamplingParams::seed, nb::arg().none())
      .def_rw("choice_index", &SamplingParams::choice_index)
      .def_rw("stop_token_ids", &SamplingParams::stop_token_ids)
      .def_rw("ignore_eos", &SamplingParams::ignore_eos)
      .def_rw("logit_bias", &SamplingParams::logit_bias)
      .def_rw("allowed_token_ids", &SamplingParams::allowed_token_ids)
      .def_rw("logprobs", &SamplingParams::logprobs, nb::arg().none())
      .def_rw("prompt_logprobs", &SamplingParams::prompt_logprobs, nb::arg().none())
      .def_rw("bad_words", &SamplingParams::bad_words)
      .def_rw("logprob_token_ids", &SamplingParams::logprob_token_ids);

  nb::class_<SamplingHandle>(module, "SharedSampling")
      .def(
          "__init__",
          [](SamplingHandle* handle, const SamplingParams& params) {
            new (handle) SamplingHandle{std::make_shared<const SamplingParams>(params)};
          },
          "params"_a, ReleaseGil());

  nb::class_<Request>(module, "Request")
      .def(nb::init<>())
      .def(
          "share_sampling",
          [](Request& request, const SamplingHandle& handle) {
            request.shared_sampling = handle.params;
          },
          "sampling"_a)
      .def_rw("num_choices", &Request::num_choices)
      .def_rw("prompt_token_ids", &Request::prompt_token_ids)
      .def_rw("sampling", &Request::sampling)
      .def_rw("cache_salt", &Request::cache_salt)
      .def_rw("classify", &Request::classify)
      .def_rw("task", &Request::task)
      .def_rw("pooling", &Request::pooling)
      .def_rw("token_type_ids", &Request::token_type_ids)
      .def_rw("priority", &Request::priority)
      .def_rw("replica", &Request::replica, nb::arg().none())
      .def_rw("is_constrained", &Request::is_constrained)
      .def_rw("image_token_id", &Request::image_token_id, nb::arg().none())
      .def_prop_rw(
          "images",
          [](const Request& request) {
            std::vector<ImageHandle> handles(request.images.size());
            for (std::size_t i = 0; i < handles.size(); ++i) handles[i].image = request.images[i];
            return handles;
          },
          [](Request& request, const std::vector<ImageHandle>& handles) {
            request.images.clear();
            for (const ImageHandle& handle : handles) request.images.push_back(handle.image);
          },
          nb::for_getter(nb::rv_policy::move))
      .def_prop_rw(
          "adapter",
          [](const Request& request) {
            return request.adapter ? std::optional(AdapterHandle{request.adapter}) : std::nullopt;
          },
          [](Request& request, const AdapterHandle* handle) {
            request.adapter = handle != nullptr ? handle->adapter : nullptr;
          },
          nb::for_setter(nb::arg().none()), nb::for_getter(nb::rv_policy::move));
}

// A view, which keeps its Output alive.
nb::ndarray<nb::numpy, float, nb::ndim<1>> values_of(Output& output) {
  return {output.values.data(), {output.values.size()}};
}

void bind_outputs(nb::module_& module) {
  nb::enum_<FinishReason>(module, "FinishReason")
      .value("STOP", FinishReason::kStop)
      .value("LENGTH", FinishReason::kLength)
      .value("ABORT", FinishReason::kAbort)
      .value("ERROR", FinishReason::kError);

  nb::class_<TokenLogprobs>(module, "TokenLogprobs")
      .def_ro("token_id", &TokenLogprobs::token_id)
      .def_ro("logprob", &TokenLogprobs::logprob)
      .def_ro("rank", &TokenLogprobs::rank)
      .def_ro("top_token_ids", &TokenLogprobs::top_token_ids)
      .def_ro("top_logprobs", &TokenLogprobs::top_logprobs)
      .def_ro("chosen_logprobs", &TokenLogprobs::chosen_logprobs);

  nb::class_<Output>(module, "Output")
      .def_ro("request_id", &Output::request_id)
      .def_ro("token_ids", &Output::token_ids)
      .def_ro("logprobs", &Output::logprobs)
      .def_ro("prompt_logprobs", &Output::prompt_logprobs)
      .def_ro("num_cached_tokens", &Output::num_cached_tokens)
      .def_ro("finish_reason", &Output::finish_reason)
      .def_ro("error", &Output::error)
      .def_ro("no_token_allowed", &Output::no_token_allowed)
      .def_ro("label_logits", &Output::label_logits)
      .def_prop_ro("values", values_of, nb::rv_policy::reference_internal)
      .def_ro("num_values_per_row", &Output::num_values_per_row)
      .def_ro("queued_seconds", &Output::queued_seconds);
}

std::vector<Output> poll(Engine& engine, double timeout_seconds) {
  if (!(timeout_seconds > 0)) return engine.poll();
  const WithoutGil release;
  const std::chrono::duration<double> timeout(std::min(timeout_seconds, 1e9));
  return engine.poll(std::chrono::ceil<std::chrono::milliseconds>(timeout));
}

ImageHandle prepare_image(const Engine& engine, int width, int height, nb::handle rgb,
                          const std::string& mm_processor_kwargs) {
  const BytesView view(rgb);
  const WithoutGil release;
  return {engine.prepare_image({width, height, view.bytes()}, mm_processor_kwargs)};
}

void allow_tokens(Engine& engine, RequestId id, nb::handle mask) {
  const BytesView view(mask);
  const auto bytes = view.bytes();
  // Words are little-endian, so a last one that is cut short allows nothing more.
  std::vector<std::uint32_t> words((bytes.size() + 3) / 4);
  std::ranges::copy(bytes, reinterpret_cast<std::uint8_t*>(words.data()));
  engine.allow_tokens(id, std::move(words));
}

void bind_engine(nb::module_& module) {
  nb::class_<MixMember>(module, "MixMember")
      .def(nb::init<std::filesystem::path, float, std::optional<ChannelScales>, std::string>(),
           "folder"_a, "weight"_a, "scales"_a = nb::none(), "version"_a = "");

  nb::class_<Engine>(module, "Engine")
      .def(nb::init<const EngineOptions&>(), "options"_a, ReleaseGil())
      .def_prop_ro("info", &Engine::info)
      .def_prop_ro("output_fd", &Engine::output_fd)
      .def(
          "load_adapter",
          [](const Engine& engine, const std::filesystem::path& folder,
             const ChannelScales* scales) {
            return AdapterHandle{engine.load_adapter(folder, scales)};
          },
          "folder"_a, "scales"_a = nb::none(), ReleaseGil())
      .def(
          "load_mix",
          [](const Engine& engine, const std::vector<MixMember>& members) {
            return AdapterHandle{engine.load_mix(members)};
          },
          "members"_a, ReleaseGil())
      .def(
          "write_moved_adapter",
          [](const Engine& engine, const std::filesystem::path& folder, const ChannelScales& scales,
             const std::filesystem::path& out, const std::string& base_model_name) {
            return AdapterHandle{engine.write_moved_adapter(folder, scales, out, base_model_name)};
          },
          "folder"_a, "scales"_a, "out"_a, "base_model_name"_a, ReleaseGil())
      .def("original_parts", &Engine::original_parts)
      .def("fit_channel_scales", &Engine::fit_channel_scales, "original"_a, ReleaseGil())
      .def("load_channel_scales", &Engine::load_channel_scales, "file"_a, ReleaseGil())
      .def("prepare_image", prepare_image, "width"_a, "height"_a, "rgb"_a,
           "mm_processor_kwargs"_a = "")
      .def("submit", &Engine::submit, "requests"_a)
      .def("allow_tokens", allow_tokens, "request_id"_a, "mask"_a)
      .def("abort", &Engine::abort, "request_id"_a)
      .def("poll", poll, "timeout_seconds"_a = 0.0)
      .def("stats", &Engine::stats)
      .def("failure", &Engine::failure)
      .def("reset_prefix_cache", &Engine::reset_prefix_cache)
      .def("pause", &Engine::pause, ReleaseGil())
      .def("sleep", &Engine::sleep, ReleaseGil())
      .def("resume", &Engine::resume, ReleaseGil())
      .def("stop", &Engine::stop, ReleaseGil());
}

}  // namespace
}  // namespace graft

NB_MODULE(_core, module) {
  // An engine that a program still holds at exit is no leak.
  nanobind::set_leak_warnings(false);
  module.doc() = "The C++ engine. include/graft/ documents each class and field.";
  module.attr("__version__") = GRAFT_VERSION;
  graft::bind_errors(module);
  graft::bind_options(module);
  graft::bind_pooling(module);
  graft::bind_adapter(module);
  graft::bind_images(module);
  graft::bind_status(module);
  graft::bind_scales(module);
  graft::bind_requests(module);
  graft::bind_outputs(module);
  graft::bind_engine(module);
  graft::bind_gguf(module);
  graft::bind_inspection(module);
}
