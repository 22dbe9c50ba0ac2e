#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace caffe {

// Becomes caffe.Error in Python. The net adds the file, line and layer to a layer's errors.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class OutOfMemory : public Error {
 public:
  using Error::Error;
};

// The loss is no longer finite.
class Diverged : public Error {
 public:
  using Error::Error;
};

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

inline std::string mebibytes(long bytes) { return text((bytes + (1 << 20) - 1) >> 20, " MiB"); }

template <class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void fail(const Parts&... parts) {
  throw Error(text(parts...));
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

// Says where an action's errors come from.
template <class Action>
void at_place(const std::string& place, Action action) {
  try {
    action();
  } catch (const Error& error) {
    fail(place, ": ", error.what());
  }
}

}  // namespace caffe
