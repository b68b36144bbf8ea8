#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>

namespace graft {

// What is wrong with a checkpoint or an adapter, for programs to tell errors apart.
enum class Fault : std::uint8_t {
  kOther,
  kMissingFile,
  kTruncatedFile,
  kCorruptFile,
  kInvalidConfig,
  kUnsupported,  // valid, as far as graft can tell, but of a kind that graft does not run
  kMissingTensor,
  kExtraTensor,
  kConfigMismatch,  // a tensor's shape, type or range is not what the config implies
  kInvalidTensor,
  kNotFinite,
  kGptqVersion,
};

// The base of everything graft throws for bad input. A message names the file or field, the cause
// and the remedy.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
  Error(Fault fault, std::string subject, const std::string& message)
      : std::runtime_error(message), fault_(fault), subject_(std::move(subject)) {}

  [[nodiscard]] Fault fault() const { return fault_; }
  // The file, tensor or config key at fault. It may be empty.
  [[nodiscard]] const std::string& subject() const { return subject_; }

 private:
  Fault fault_ = Fault::kOther;
  std::string subject_;
};

// An engine option is invalid, contradicts the checkpoint, or asks for more memory than there is.
class OptionError : public Error {
 public:
  using Error::Error;
};

// A checkpoint is broken, or uses something that graft cannot compute exactly.
class CheckpointError : public Error {
 public:
  using Error::Error;
};

// An adapter is broken, does not fit the model, or uses something that graft cannot compute
// exactly.
class AdapterError : public Error {
 public:
  using Error::Error;
};

// A request is invalid. The message starts with the name of the field at fault.
class RequestError : public Error {
 public:
  using Error::Error;
};

// The engine takes no more requests, because it was stopped or its step loop failed.
class EngineStoppedError : public Error {
 public:
  using Error::Error;
};

}  // namespace graft
