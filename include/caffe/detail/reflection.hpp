// Walks the fields of a functor. Its pointers tell the plan what a step reads (const) and writes,
// and its other fields become compile-time constants of the GPU kernel.
#pragma once

#include <type_traits>
#include <typeinfo>

#include "caffe/kernel/portable.hpp"

namespace caffe {

class FieldVisitor {
 public:
  virtual void open(const char* source_file) = 0;  // null unless the struct is a kernel
  virtual void close() = 0;
  virtual void integer(Int64 value, const std::type_info* enumeration, Role role) = 0;
  virtual void real(float value, Role role) = 0;
  virtual void pointer(const void* field, const std::type_info& type, bool writes) = 0;

 protected:
  ~FieldVisitor() = default;
};

namespace reflection {

struct Anything {
  template <class T>
  operator T() const;
};

template <class T, class... Fields>
constexpr int field_count() {
  if constexpr (requires { T{Fields{}..., Anything{}}; }) {
    return field_count<T, Fields..., Anything>();
  } else {
    return sizeof...(Fields);
  }
}

template <class T>
constexpr bool kIsArray = false;
template <class T, int N>
constexpr bool kIsArray<Array<T, N>> = true;

// Calls visit(member) for each member of an aggregate, or each item of an Array.
template <class T, class Visit>
CAFFE_INLINE void each_member(T& value, Visit visit) {
  using Plain = std::remove_const_t<T>;
  if constexpr (kIsArray<Plain>) {
    for (auto& item : value.items) visit(item);
  }
  constexpr int count = kIsArray<Plain> ? 0 : field_count<Plain>();
  static_assert(count <= 10, "group some of the functor's fields in a struct");
#define CAFFE_MEMBERS(n, ...)                                      \
  if constexpr (count == n) {                                      \
    auto& [__VA_ARGS__] = value;                                   \
    [&](auto&... members) { (visit(members), ...); }(__VA_ARGS__); \
  }
  CAFFE_MEMBERS(1, a)
  CAFFE_MEMBERS(2, a, b)
  CAFFE_MEMBERS(3, a, b, c)
  CAFFE_MEMBERS(4, a, b, c, d)
  CAFFE_MEMBERS(5, a, b, c, d, e)
  CAFFE_MEMBERS(6, a, b, c, d, e, f)
  CAFFE_MEMBERS(7, a, b, c, d, e, f, g)
  CAFFE_MEMBERS(8, a, b, c, d, e, f, g, h)
  CAFFE_MEMBERS(9, a, b, c, d, e, f, g, h, i)
  CAFFE_MEMBERS(10, a, b, c, d, e, f, g, h, i, j)
#undef CAFFE_MEMBERS
}

template <class T>
void visit(FieldVisitor& visitor, const T& value, Role role = Role::kSize) {
  if constexpr (std::is_pointer_v<T>) {
    visitor.pointer(&value, typeid(T), !std::is_const_v<std::remove_pointer_t<T>>);
  } else if constexpr (std::is_same_v<T, float>) {
    visitor.real(value, role);
  } else if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
    visitor.integer(static_cast<Int64>(value), std::is_enum_v<T> ? &typeid(T) : nullptr,
                    std::is_same_v<T, Index> ? role : Role::kFixed);
  } else {
    static_assert(std::is_aggregate_v<T> && std::is_trivially_copyable_v<T>,
                  "a functor holds only floats, integers, enums, pointers and structs of those");
    if constexpr (requires { T::kSource; }) {
      visitor.open(T::kSource);
    } else {
      visitor.open(nullptr);
    }
    if (kIsArray<T>) visitor.open(nullptr);  // its braces are double
    [[maybe_unused]] int field = 0;
    each_member(value, [&](const auto& member) {
      if constexpr (requires { value.role_of(0); }) {
        if (role == Role::kSize) return visit(visitor, member, value.role_of(field++));
      }
      visit(visitor, member, role);
    });
    if (kIsArray<T>) visitor.close();
    visitor.close();
  }
}

}  // namespace reflection
}  // namespace caffe
