#pragma once

#include <list>

#include "runtime/plan.hpp"

namespace caffe {

// Some consecutive layers at one set of shapes: what their passes would read and write if they ran
// one by one, and the plans that have been made for them.
class Section {
 public:
  // The data or the diff of a blob.
  struct Member {
    int variable;
    bool is_diff;
    Index bytes = 0;
    bool read = false;           // its pass needs the contents from before
    bool written = false;        // by its pass: forward for data, and backward for a diff
    bool read_backward = false;  // data that no in-place layer overwrites
    bool on_boundary = false;    // other layers use it too
    int last_writer = -1;
  };
  using Visibility = std::vector<char>;  // for each member

  Section(int first, std::span<const LoweredPtr> layers);

  int last() const { return first + int(layers.size()) - 1; }
  std::shared_ptr<Plan> plan(const Visibility& visible, GraphOptions options, Context& context);

  const int first;
  const std::vector<LoweredPtr> layers;
  std::vector<Member> members;
  std::vector<Slot> weights;
  std::vector<BufferPtr> state;
  std::vector<Layer*> sources;  // the layers that may have to read ahead
  bool runs_backward = false;

 private:
  struct Planned {
    Visibility visible;
    GraphOptions options;
    std::shared_ptr<Plan> plan;
  };
  std::list<Planned> plans_;  // the latest first
};

using SectionPtr = std::shared_ptr<Section>;

// Keeps the sections that were used last, as many as hold the net's layers a few times over.
class SectionCache {
 public:
  explicit SectionCache(int layers) : by_first_(layers + 1), room_(kCopies * (layers + 1)) {}

  SectionPtr find(int first, std::span<const LoweredPtr> layers);

 private:
  static constexpr int kCopies = 24;
  using Recent = std::list<SectionPtr>;

  Recent recent_;
  std::vector<std::vector<Recent::iterator>> by_first_;
  Index room_;
};

}  // namespace caffe
