// The part of graft._core that is graft/inspect.h.

#include "graft/inspect.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "gil.h"

namespace graft {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

void bind_problems(nb::module_& module) {
  nb::enum_<Fault>(module, "Fault")
      .value("OTHER", Fault::kOther)
      .value("MISSING_FILE", Fault::kMissingFile)
      .value("TRUNCATED_FILE", Fault::kTruncatedFile)
      .value("CORRUPT_FILE", Fault::kCorruptFile)
      .value("INVALID_CONFIG", Fault::kInvalidConfig)
      .value("UNSUPPORTED", Fault::kUnsupported)
      .value("MISSING_TENSOR", Fault::kMissingTensor)
      .value("EXTRA_TENSOR", Fault::kExtraTensor)
      .value("CONFIG_MISMATCH", Fault::kConfigMismatch)
      .value("INVALID_TENSOR", Fault::kInvalidTensor)
      .value("NOT_FINITE", Fault::kNotFinite)
      .value("GPTQ_VERSION", Fault::kGptqVersion);

  // A path or a tensor's name need not be UTF-8.
  const auto lenient = [](std::string Problem::*member) {
    return [member](const Problem& problem) {
      const std::string& text = problem.*member;
      return nb::steal<nb::str>(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
    };
  };
  nb::class_<Problem>(module, "Problem")
      .def_ro("fault", &Problem::fault)
      .def_prop_ro("subject", lenient(&Problem::subject))
      .def_prop_ro("message", lenient(&Problem::message))
      .def_ro("count", &Problem::count);
}

void bind_facts(nb::module_& module) {
  nb::class_<FormatGroup>(module, "FormatGroup")
      .def_ro("format", &FormatGroup::format)
      .def_ro("modules", &FormatGroup::modules)
      .def_ro("num_parameters", &FormatGroup::num_parameters);

  nb::class_<SkippedTensors>(module, "SkippedTensors")
      .def_ro("reason", &SkippedTensors::reason)
      .def_ro("names", &SkippedTensors::names);

  nb::class_<AdapterFacts>(module, "AdapterFacts")
      .def_ro("problems", &AdapterFacts::problems)
      .def_ro("rank", &AdapterFacts::rank)
      .def_ro("lora_modules", &AdapterFacts::lora_modules)
      .def_ro("replaced_modules", &AdapterFacts::replaced_modules)
      .def_ro("is_untrained", &AdapterFacts::is_untrained)
      .def_ro("invocation_tokens", &AdapterFacts::invocation_tokens)
      .def_ro("warnings", &AdapterFacts::warnings)
      .def_ro("tasks", &AdapterFacts::tasks)
      .def_ro("pooling", &AdapterFacts::pooling);

  nb::class_<LinearShape>(module, "LinearShape")
      .def_ro("name", &LinearShape::name)
      .def_ro("outputs", &LinearShape::outputs)
      .def_ro("inputs", &LinearShape::inputs);

  nb::class_<CheckpointFacts>(module, "CheckpointFacts")
      .def_ro("problems", &CheckpointFacts::problems)
      .def_ro("model_type", &CheckpointFacts::model_type)
      .def_ro("vocab_size", &CheckpointFacts::vocab_size)
      .def_ro("max_model_len", &CheckpointFacts::max_model_len)
      .def_ro("eos_token_ids", &CheckpointFacts::eos_token_ids)
      .def_ro("formats", &CheckpointFacts::formats)
      .def_ro("skipped", &CheckpointFacts::skipped)
      .def_ro("assumed", &CheckpointFacts::assumed)
      .def_ro("config_json", &CheckpointFacts::config_json)
      .def_ro("stored_head", &CheckpointFacts::stored_head)
      .def_ro("head_equals_embedding", &CheckpointFacts::head_equals_embedding)
      .def_ro("may_be_rescaled", &CheckpointFacts::may_be_rescaled)
      .def_ro("is_awq", &CheckpointFacts::is_awq)
      .def_ro("stored_bytes", &CheckpointFacts::stored_bytes)
      .def_ro("sequence_bytes", &CheckpointFacts::sequence_bytes)
      .def_ro("available_bytes", &CheckpointFacts::available_bytes)
      .def_ro("adapters", &CheckpointFacts::adapters)
      .def_ro("linears", &CheckpointFacts::linears)
      .def_ro("gpu_name", &CheckpointFacts::gpu_name)
      .def_ro("gpu_available_bytes", &CheckpointFacts::gpu_available_bytes)
      .def_ro("tasks", &CheckpointFacts::tasks)
      .def_ro("pooling", &CheckpointFacts::pooling);

  nb::class_<PathAgreement>(module, "PathAgreement")
      .def_ro("instruction_set", &PathAgreement::instruction_set)
      .def_ro("errors", &PathAgreement::errors)
      .def_ro("first_departure", &PathAgreement::first_departure)
      .def_ro("kl", &PathAgreement::kl)
      .def_ro("task", &PathAgreement::task)
      .def_ro("reference_values", &PathAgreement::reference_values)
      .def_ro("fast_values", &PathAgreement::fast_values)
      .def_ro("num_values_per_row", &PathAgreement::num_values_per_row);
}

void bind_work(nb::module_& module) {
  nb::class_<MachineLimits>(module, "MachineLimits")
      .def_ro("instruction_set", &MachineLimits::instruction_set)
      .def_ro("num_threads", &MachineLimits::num_threads)
      .def_ro("read_bytes", &MachineLimits::read_bytes)
      .def_ro("int4", &MachineLimits::int4)
      .def_ro("int8", &MachineLimits::int8)
      .def_ro("float32", &MachineLimits::float32)
      .def_ro("gpu_name", &MachineLimits::gpu_name)
      .def_ro("gpu_multiply_adds", &MachineLimits::gpu_multiply_adds);

  nb::class_<AttentionWork>(module, "AttentionWork")
      .def_ro("window", &AttentionWork::window)
      .def_ro("chunk", &AttentionWork::chunk)
      .def_ro("multiply_adds", &AttentionWork::multiply_adds)
      .def_ro("cache_bytes", &AttentionWork::cache_bytes);

  nb::class_<TokenWork>(module, "TokenWork")
      .def_ro("int4", &TokenWork::int4)
      .def_ro("int8", &TokenWork::int8)
      .def_ro("float32", &TokenWork::float32)
      .def_ro("weight_bytes", &TokenWork::weight_bytes)
      .def_ro("expert_bytes", &TokenWork::expert_bytes)
      .def_ro("adapter_bytes", &TokenWork::adapter_bytes)
      .def_ro("state_bytes", &TokenWork::state_bytes)
      .def_ro("attention", &TokenWork::attention);

  nb::class_<ModelWork>(module, "ModelWork")
      .def_ro("unsampled", &ModelWork::unsampled)
      .def_ro("sampled", &ModelWork::sampled)
      .def_ro("all_expert_bytes", &ModelWork::all_expert_bytes);
}

}  // namespace

void bind_inspection(nb::module_& module) {
  bind_problems(module);
  bind_facts(module);
  bind_work(module);
  module.def("inspect_checkpoint", inspect_checkpoint, "options"_a, "adapters"_a, "reads_values"_a,
             ReleaseGil());
  module.def("compare_paths", compare_paths_with_types, "options"_a, "tokens"_a,
             "adapter"_a = nb::none(), "token_type_ids"_a = std::vector<int>(), ReleaseGil());
  module.def("measure_limits", measure_limits, "options"_a, ReleaseGil());
  module.def("count_work", count_work, "options"_a, "adapters"_a, ReleaseGil());
}

}  // namespace graft
