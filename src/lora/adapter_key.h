#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace graft {

// The parsed name of a tensor in an adapter file, independent of how the trainer spelled it.
struct AdapterKey {
  enum class Part : std::uint8_t {
    kLoraA,
    kLoraB,
    kLoraBias,
    kEmbeddingA,
    kEmbeddingB,
    kMagnitude,
    kTokenRows,
    kParameter,  // a parameter of the base module itself
    kUnused,     // matters only in training
  };

  Part part = Part::kParameter;
  std::string module;              // its path in the model that was trained
  std::string suffix;              // what follows that path when PEFT saves the tensor
  std::string parameter;           // with kParameter: "weight", "bias", "weight.absmax"...
  std::string adapter_name;        // such as "default", which only a raw state dict keeps
  bool is_marked_as_copy = false;  // spelled with "modules_to_save"

  // The name that save_pretrained gives the tensor.
  [[nodiscard]] std::string spelled_by_peft() const;
};

// A name with no PEFT suffix parses as kParameter, of a module that may not exist.
AdapterKey parse_adapter_key(std::string_view name);

}  // namespace graft
