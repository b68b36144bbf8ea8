#include "ranks/thrown.h"

#include <array>
#include <new>

namespace graft {
namespace {

struct Type {
  bool (*matches)(const std::exception& exception);
  void (*raise)(const Thrown& thrown);
};

template <class T>
bool is_a(const std::exception& exception) {
  return dynamic_cast<const T*>(&exception) != nullptr;
}

template <class T>
constexpr Type kErrorType = {
    is_a<T>, [](const Thrown& thrown) { throw T(thrown.fault, thrown.subject, thrown.message); }};

constexpr std::array kTypes = {
    kErrorType<OptionError>,
    kErrorType<CheckpointError>,
    kErrorType<AdapterError>,
    kErrorType<RequestError>,
    kErrorType<EngineStoppedError>,
    Type{is_a<std::bad_alloc>, [](const Thrown& /*thrown*/) { throw std::bad_alloc(); }},
};

}  // namespace

Thrown Thrown::of(const std::exception& exception) {
  Thrown thrown{.message = exception.what()};
  while (thrown.type < kTypes.size() && !kTypes[thrown.type].matches(exception)) ++thrown.type;
  if (const auto* error = dynamic_cast<const Error*>(&exception)) {
    thrown.fault = error->fault();
    thrown.subject = error->subject();
  }
  return thrown;
}

void Thrown::rethrow() const {
  if (type < kTypes.size()) kTypes[type].raise(*this);
  throw std::runtime_error(message);
}

}  // namespace graft
