// Holds a kernel's `Arguments` against the host's list of them. layout.py ends every source with these checks.
#pragma once

// A type's code in Python's struct module, which also fixes its size.
template <typename T>
constexpr char host_code = '?';
template <typename T>
constexpr char host_code<T*> = 'P';
template <>
constexpr char host_code<long long> = 'q';
template <>
constexpr char host_code<unsigned long long> = 'Q';
template <>
constexpr char host_code<int> = 'i';
template <>
constexpr char host_code<unsigned> = 'I';
template <>
constexpr char host_code<float> = 'f';

// NVRTC has no offsetof.
#define HOST_FIELD(name, offset, code)                                                                    \
  static_assert(__INTADDR__(&((Arguments*)0)->name) == offset, "the host puts " #name " somewhere else"); \
  static_assert(host_code<decltype(Arguments::name)> == code, "the host gives " #name " another type");

// Does not compile if the kernel takes anything else, or if `Arguments` has a field that the host does not name.
#define HOST_KERNEL(kernel, ...)                                         \
  static_assert(sizeof(static_cast<void (*)(Arguments)>(&kernel)) != 0); \
  inline void name_every_field(Arguments& all) { [[maybe_unused]] auto& [__VA_ARGS__] = all; }
