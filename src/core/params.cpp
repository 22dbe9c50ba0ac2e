#include "caffe/params.hpp"

#include "caffe/error.hpp"

namespace caffe {

Params::Params(Fields present, const Params* defaults)
    : present_(std::make_shared<const Fields>(std::move(present))),
      defaults_(defaults ? defaults->present_ : nullptr) {}

bool Params::has(std::string_view name) const { return present_->contains(name); }

int Params::size(std::string_view name) const {
  const auto field = present_->find(name);
  return field == present_->end() ? 0 : static_cast<int>(field->second.size());
}

const Params::Value& Params::value(std::string_view name, int i) const {
  for (const Fields* fields : {present_.get(), defaults_.get()}) {
    if (!fields) continue;
    const auto field = fields->find(name);
    if (field != fields->end() && i < std::ssize(field->second)) return field->second[i];
  }
  fail("field ", name, " has no value ", i);
}

Index Params::integer(std::string_view name, int i) const {
  return std::get<Index>(value(name, i));
}

float Params::real(std::string_view name, int i) const {
  return static_cast<float>(std::get<double>(value(name, i)));
}

const std::string& Params::string(std::string_view name, int i) const {
  return std::get<std::string>(value(name, i));
}

const Params& Params::message(std::string_view name, int i) const {
  return std::get<Params>(value(name, i));
}

Shape Params::integers(std::string_view name) const {
  Shape values;
  for (int i = 0; i < size(name); ++i) values.push_back(integer(name, i));
  return values;
}

}  // namespace caffe
