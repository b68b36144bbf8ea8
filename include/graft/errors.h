#pragma once

#include <stdexcept>

namespace graft {

// The base of everything graft throws for bad input. A message names the file or field, the cause
// and the remedy.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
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
