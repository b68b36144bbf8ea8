#pragma once

// Elementary functions that give the same bits on every machine. The C library's do not: their last
// bit depends on its version, and on whether the CPU has FMA. These use only operations whose
// result IEEE 754 defines. Their error is about 1e-14, so the float overloads all but always round
// correctly.

namespace graft::repeatable {

// Results below 1e-307 are flushed to 0.
double exp(double x);
double log(double x);
double log1p(double x);

inline float exp(float x) { return static_cast<float>(exp(double{x})); }
inline float log(float x) { return static_cast<float>(log(double{x})); }
inline float log1p(float x) { return static_cast<float>(log1p(double{x})); }

// `base` must be positive and finite.
inline float pow(float base, float exponent) {
  return static_cast<float>(exp(exponent * log(double{base})));
}

struct SinCos {
  float sin;
  float cos;
};
// Beyond 2^31, the angle is in effect changed by a relative 4e-17.
SinCos sin_cos(float angle);

}  // namespace graft::repeatable
