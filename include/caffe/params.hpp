#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "caffe/shape.hpp"

namespace caffe {

// One message of a prototxt. Absent fields read as the schema's defaults, enums as their names
// and booleans as integers.
class Params {
 public:
  using Value = std::variant<Index, double, std::string, Params>;
  using Fields = std::map<std::string, std::vector<Value>, std::less<>>;

  Params(Fields present, const Params* defaults);

  bool has(std::string_view name) const;
  // How many values a repeated field has.
  int size(std::string_view name) const;

  Index integer(std::string_view name, int i = 0) const;
  bool flag(std::string_view name, int i = 0) const { return integer(name, i) != 0; }
  float real(std::string_view name, int i = 0) const;
  const std::string& string(std::string_view name, int i = 0) const;
  const Params& message(std::string_view name, int i = 0) const;
  Shape integers(std::string_view name) const;

 private:
  const Value& value(std::string_view name, int i) const;

  std::shared_ptr<const Fields> present_, defaults_;
};

}  // namespace caffe
