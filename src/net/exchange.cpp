#include "caffe/layer.hpp"

namespace caffe {

struct TakeMean {
  CAFFE_KERNEL;
  const float* sums;
  float workers;
  float* to;
  CAFFE_INLINE void operator()(Index i) const { to[i] = sums[i] / workers; }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include "net/exchange.hpp"

namespace caffe {

// The layout follows from the net alone, since workers on unlike machines may plan differently.
Exchange::Exchange(std::shared_ptr<const Workers> workers, const std::vector<Learnable>& learnables,
                   const std::vector<int>& statistics, Index extra)
    : workers_(std::move(workers)), buckets_(1) {
  constexpr Index kAlignment = 4, kLeastBucket = 1 << 18;
  std::vector<Member> members;
  Index total = 0;
  const auto add = [&](const Learnable& learnable, bool is_gradient) {
    const Index count = learnable.blob->count();
    members.push_back({is_gradient ? learnable.diff : learnable.data, count, total, is_gradient});
    total += round_up(count, kAlignment);
  };
  for (const int number : statistics) add(learnables.at(number), false);
  for (auto learnable = learnables.rbegin(); learnable != learnables.rend(); ++learnable) {
    if (learnable->lr_mult != 0) add(*learnable, true);
  }
  // Each takes half of what is left, since nothing overlaps the last one.
  const Index least = max(kLeastBucket, total / 16);
  for (const Member& member : members) {
    const Index begin = buckets_.back().begin;
    if (member.offset - begin >= max(least, (total - begin) / 2))
      buckets_.push_back({member.offset});
    buckets_.back().members.push_back(member);
    buckets_.back().end = member.offset + round_up(member.count, kAlignment);
  }
  extra_offset_ = total;
  flat_ = make_buffer(buckets_.back().end = total + extra);
}

std::vector<Index> Exchange::bucket_sizes() const {
  std::vector<Index> sizes;
  for (const Bucket& bucket : buckets_) sizes.push_back(bucket.end - bucket.begin);
  return sizes;
}

const float* Exchange::record(Recorder& recorder,
                              const std::function<void(float*)>& write_extra) const {
  recorder.begin("exchange");
  float* const flat = recorder.use(flat_);
  for (const Bucket& bucket : buckets_) {
    for (const auto [variable, count, offset, is_gradient] : bucket.members) {
      float* const own = recorder.use_variable(variable, count);
      recorder.copy(count, is_gradient ? recorder.started(own, count) : own, flat + offset);
    }
    if (&bucket == &buckets_.back()) write_extra(flat + extra_offset_);
    recorder.on_host(flat + bucket.begin, [all = workers_, count = bucket.end - bucket.begin](
                                              float* values) { all->start_sum(values, count); });
  }
  recorder.on_host(flat, [all = workers_](float*) { all->finish_sums(); });
  for (const Bucket& bucket : buckets_) {
    for (const auto [variable, count, offset, is_gradient] : bucket.members) {
      recorder.map(
          count, TakeMean{flat + offset, float(workers()), recorder.use_variable(variable, count)});
    }
  }
  return flat + extra_offset_;
}

}  // namespace caffe

#endif
