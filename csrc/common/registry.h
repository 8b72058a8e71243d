// How a kernel reaches Python. `SV_EXPORT("name", function)` at namespace scope is all it takes.
//
// Parameters are pointers, integers, bools or floating-point numbers; the result is void or an
// integer. The function runs without the GIL, and its exceptions arrive in Python. Only
// module.cpp includes pybind11, which keeps every other file quick to compile.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

// What this file is being compiled for. Kernels live in `namespace sv::SV_TARGET`, so that the
// copies made for different instruction sets stay apart. A *_cpu.cpp file must have no other
// global with a constructor, which would run at import on CPUs that lack those instructions.
#ifndef SV_TARGET
#ifdef __CUDACC__
#define SV_TARGET cuda
#else
#define SV_TARGET baseline
#endif
#endif

namespace sv {

// Where the current call runs, as torch has it.
struct Context {
  int threads;   // CPU
  int device;    // CUDA
  void* stream;  // CUDA
};
const Context& context();

union Word {
  int64_t integer;
  double real;
};
using Thunk = int64_t (*)(const Word*);

// `signature` has one letter per parameter: 'r' for a real number, 'i' for anything else.
bool add_kernel(const char* target, const char* name, const char* signature, Thunk thunk);

template <class T>
T from_word(Word word) {
  if constexpr (std::is_pointer_v<T>) return reinterpret_cast<T>(word.integer);
  else if constexpr (std::is_floating_point_v<T>) return static_cast<T>(word.real);
  else return static_cast<T>(word.integer);
}

template <class Pointer, Pointer Function>
struct Export;

template <class Result, class... Args, Result (*Function)(Args...)>
struct Export<Result (*)(Args...), Function> {
  static constexpr char signature[] = {(std::is_floating_point_v<Args> ? 'r' : 'i')..., '\0'};

  template <std::size_t... I>
  static int64_t call(const Word* words, std::index_sequence<I...>) {
    if constexpr (std::is_void_v<Result>) return Function(from_word<Args>(words[I])...), 0;
    else return Function(from_word<Args>(words[I])...);
  }
  static int64_t thunk(const Word* words) {
    return call(words, std::index_sequence_for<Args...>{});
  }
};

}  // namespace sv

#define SV_STRING_(x) #x
#define SV_STRING(x) SV_STRING_(x)
#define SV_JOIN_(a, b) a##b
#define SV_JOIN(a, b) SV_JOIN_(a, b)
#define SV_EXPORT(name, ...)                                                  \
  [[maybe_unused]] static const bool SV_JOIN(sv_export_, __COUNTER__) =       \
      ::sv::add_kernel(SV_STRING(SV_TARGET), name,                            \
                       ::sv::Export<decltype(&__VA_ARGS__), &__VA_ARGS__>::signature, \
                       ::sv::Export<decltype(&__VA_ARGS__), &__VA_ARGS__>::thunk)
