// The merge rule's loops. In all of them d = weights - base is this solver's change, r = shared -
// base is the other solvers', and `lead`, which may be null, is what the last merge handed over in
// advance, in bfloat16. Sums saturate, so finite inputs never give an infinity.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ibsync {

enum class Format { kFloat32, kBfloat16, kFloat16 };

// Dot products of d, r and l, the lead.
struct Products {
  float dr = 0, rr = 0, dd = 0, dl = 0, ll = 0, lr = 0;

  void operator+=(const Products& more) {
    dr += more.dr, rr += more.rr, dd += more.dd, dl += more.dl, ll += more.ll, lr += more.lr;
  }
};

struct Survey {
  Products products;
  bool finite;    // Whether every d is.
  bool changed;   // Whether any d, or any of the lead, is not zero.
  bool moderate;  // Whether the squares are finite. A delta is then too small to make a sum
                  // overflow.
};

Survey survey(const float* weights, const float* base, const float* shared, const uint16_t* lead,
              size_t count);

// Whether the weights have the base's bits. It stops at the first run that differs.
bool untouched(const float* weights, const float* base, size_t count);

struct Shares {
  float own;              // Of d.
  float ahead;            // Of d: the new lead.
  float overlap;          // Of r.
  bool moderate = false;  // As the survey has found. Saturating can then be left out.
};

// What `shared` was made of. What follows it there is fetched into the cache meanwhile.
struct Parts {
  const float* position;
  const float* in_flight;
};

enum class Write {
  kAdd,
  kReplace,
  kBypass,  // Replaces without the cache. It needs a line's start, and then `finish_bypassing`.
};

// Writes delta = own * d + (ahead * d - lead) - overlap * r to `pending`, and then
// weights = base = shared + delta.
void hand_over(float* weights, float* base, const float* shared, uint16_t* lead, float* pending,
               Write write, Shares shares, Parts parts, size_t count);

// The same with delta = d, but it leaves the weights as they are: base = weights.
void hand_over_all(const float* weights, float* base, float* pending, bool accumulate,
                   size_t count);

// For 16-bit weights. With `base`, values = base + what the weights have moved by; else the
// weights.
void widen(float* values, const uint16_t* weights, const float* base, Format format, size_t count);
void narrow(uint16_t* weights, const float* values, Format format, size_t count);

}  // namespace ibsync
