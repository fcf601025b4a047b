// Turns the three ways in which verbs calls fail into std::system_error.
#pragma once

#include <cerrno>
#include <system_error>

namespace ibsync {

// For calls that return 0, or else an error number, or -1 with errno set.
inline void check(int result, const char* call) {
  if (result) throw std::system_error(result > 0 ? result : errno, std::generic_category(), call);
}

template <class Object>
Object* check(Object* object, const char* call) {
  if (!object) throw std::system_error(errno, std::generic_category(), call);
  return object;
}

}  // namespace ibsync
