// The arithmetic of reductions.
//
// Every operation gives the same bits with its operands swapped, NaNs and signed zeros included, so
// two ranks that exchange values and each combine them agree.
#pragma once

#include <cstddef>
#include <string>

namespace ibsync::collective {

struct Arithmetic {
  size_t element_bytes = 1;
  // target = first (op) second. The target may be either operand; none need be aligned.
  void (*combine)(void* target, const void* first, const void* second, size_t count) = nullptr;
  // Null unless the sum is to become a mean. Integers round towards zero.
  void (*divide)(void* values, size_t count, int divisor) = nullptr;
};

// By numpy's name for the type. Throws std::invalid_argument for a pair that makes no sense.
Arithmetic find_arithmetic(const std::string& type, const std::string& operation);

}  // namespace ibsync::collective
