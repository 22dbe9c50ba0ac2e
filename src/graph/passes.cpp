#include "graph/passes.hpp"

namespace caffe {

std::vector<std::string> optimise(Graph& graph, const Backend& backend) {
  std::vector<std::string> applied;
#define CAFFE_RUN_PASS(name, ...) \
  if (name(graph __VA_OPT__(, ) __VA_ARGS__)) applied.emplace_back(#name)
  CAFFE_RUN_PASS(separate_versions);
  CAFFE_RUN_PASS(skip_zero_components, backend);
  CAFFE_RUN_PASS(skip_flatten);
  CAFFE_RUN_PASS(commute_average_pooling);
  CAFFE_RUN_PASS(fuse_scales);
  CAFFE_RUN_PASS(fold_for_inference);
  CAFFE_RUN_PASS(fuse_sums);
  CAFFE_RUN_PASS(fuse_gradient_sums);
  CAFFE_RUN_PASS(fuse_rectifiers);
  CAFFE_RUN_PASS(share_copies);
  CAFFE_RUN_PASS(choose_layouts);
  CAFFE_RUN_PASS(forget_winners, backend);
  CAFFE_RUN_PASS(join_in_place, backend);
  CAFFE_RUN_PASS(group_items, backend);
#undef CAFFE_RUN_PASS
  return applied;
}

}  // namespace caffe
