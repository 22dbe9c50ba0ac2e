#include "layers/detection/suppression.hpp"

namespace caffe {

struct AnchorSize {
  float width, height;
};

// Box (y * width + x) * anchors + a is anchor a of that cell, moved by its deltas.
struct AnchorPredictions {
  Index height, width, anchors;
  float stride, centre;  // of the first cell
  const AnchorSize* sizes;
  const float *deltas, *image;  // the image's height, width and scale

  CAFFE_INLINE Corners box(Index a, Index y, Index x) const {
    const Index cells = height * width;
    const float* const own = deltas + 4 * a * cells + y * width + x;
    Corners result;
    decode(x, sizes[a].width, own[0], own[2 * cells], image[1], result.left, result.right);
    decode(y, sizes[a].height, own[cells], own[3 * cells], image[0], result.top, result.bottom);
    return result;
  }

  // One axis of a box.
  CAFFE_INLINE void decode(Index cell, float size, float shift, float growth, float limit,
                           float& low, float& high) const {
    const float middle = centre + float(int(cell)) * stride + shift * size;
    const float half = size * expf(growth) / 2;
    low = max(min(middle - half, limit - 1), 0.f), high = max(min(middle + half, limit - 1), 0.f);
  }
};

struct ScoreProposals {
  CAFFE_KERNEL;
  AnchorPredictions predictions;
  float min_size, score_if_small;
  const float* from;
  float* to;

  CAFFE_INLINE void operator()(Index a, Index y, Index x) const {
    const Corners box = predictions.box(a, y, x);
    const float side = min(box.right - box.left, box.bottom - box.top) + 1;
    const Index cell = y * predictions.width + x;
    const float score = from[a * predictions.height * predictions.width + cell];
    to[cell * predictions.anchors + a] =
        side >= min_size * predictions.image[2] ? score : score_if_small;
  }
};

struct ScoredProposals {
  CAFFE_KERNEL;
  AnchorPredictions predictions;
  const float* scores;

  CAFFE_INLINE Index size(Index) const {
    return predictions.height * predictions.width * predictions.anchors;
  }
  CAFFE_INLINE float score(Index, Index i) const { return scores[i]; }
  CAFFE_INLINE Corners box(Index, Index i) const {
    const Index cell = quotient(i, predictions.anchors);
    return predictions.box(modulo(i, predictions.anchors), quotient(cell, predictions.width),
                           modulo(cell, predictions.width));
  }
};

struct WriteProposals {
  CAFFE_KERNEL;
  static constexpr int kColumns = 5;
  KeptBoxes<const float> kept;
  const int* count;
  float *rois, *scores;  // the second may be null
  int* row_count;

  CAFFE_INLINE void operator()(Index i) const {
    if (i == 0) *row_count = *count;
    if (i >= *count) return;
    rois[i * kColumns] = 0;
    kept.copy_corners(0, i, rois + i * kColumns + 1);
    if (scores) scores[i] = kept.score(0, i);
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include <cmath>

#include "caffe/varying_size.hpp"
#include "layers/detection/box_params.hpp"

namespace caffe {

// Faster R-CNN's regions of interest, from the scores and deltas of its anchors.
class ProposalLayer : public VaryingSizeLayer {
 public:
  LayerTraits traits() const override {
    return {.bottoms = {3, 3}, .tops = {1, 2}, .differentiable_bottoms = 0};
  }

  void setup(const Blobs&, const Blobs&) override {
    const double base = double(own().integer("base_size"));
    require(base > 0 && own().integer("feat_stride") > 0, "base_size or feat_stride is zero");
    for (const double ratio : listed("ratio", {0.5, 1, 2})) {
      const double width = std::round(base / std::sqrt(ratio)), height = std::round(width * ratio);
      for (const double scale : listed("scale", {8, 16, 32}))
        anchors_.push_back({float(width * scale), float(height * scale)});
    }
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Shape &scores = bottom[0]->shape(), &deltas = bottom[1]->shape();
    const Index anchors = std::ssize(anchors_);
    require_images(scores);
    require(scores[0] == 1, "it takes one image at a time, not ", scores[0]);
    require(scores[1] == 2 * anchors && deltas == Shape{1, 4 * anchors, scores[2], scores[3]},
            "its ratios and scales make ", anchors, " anchors, which need scores of ", 2 * anchors,
            " channels and deltas of ", 4 * anchors, ", but the bottoms have shapes ", scores,
            " and ", deltas);
    require(bottom[2]->count() >= 3,
            "the third bottom must hold the image's height, width and scale, but has shape ",
            bottom[2]->shape());
    const Index boxes = anchors * scores.count(2);
    require_few_boxes(boxes);
    const Index considered = limited(boxes, "pre_nms_topn");
    suppression_ = {.lists = 1,
                    .length = boxes,
                    .score_threshold = kLowestScore,
                    .most_considered = considered,
                    .most_kept = limited(considered, "post_nms_topn"),
                    .rule = {.threshold = own().real("nms_thresh"), .eta = 1, .margin = 1}};
    reserve_rows(top, suppression_.most_kept);
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Port& given = ports.bottom[0];
    const AnchorPredictions predictions{.height = given.shape[2],
                                        .width = given.shape[3],
                                        .anchors = std::ssize(anchors_),
                                        .stride = float(own().integer("feat_stride")),
                                        .centre = float(own().integer("base_size")) / 2,
                                        .sizes = recorder.constant(anchors_),
                                        .deltas = ports.bottom[1].data,
                                        .image = ports.bottom[2].data};
    float* const scores = recorder.scratch(suppression_.length);
    recorder.map(
        Extent{predictions.anchors, predictions.height, predictions.width},
        ScoreProposals{predictions, float(own().integer("min_size")),
                       drops_small() ? kLowestScore : 0, given.data + suppression_.length, scores},
        1, 32);
    const auto [kept, count] = suppression_.record(recorder, ScoredProposals{predictions, scores});
    recorder.map(
        suppression_.most_kept,
        WriteProposals{kept, count, ports.top[0].data,
                       ports.top.size() > 1 ? ports.top[1].data : nullptr, row_count(recorder)});
  }

 private:
  const Params& own() const { return params().message("proposal_param"); }
  bool drops_small() const { return own().flag("drop_small"); }
  Index limited(Index count, const char* field) const {
    return own().integer(field) > 0 ? min(count, own().integer(field)) : count;
  }

  std::vector<float> listed(const char* field, std::vector<float> usual) const {
    return own().has(field) ? positive_values(own(), field) : usual;
  }

  // The Python layer, which drops small boxes, gives its scores as a column.
  void shape_tops(const Blobs& top, Index rows) const override {
    top[0]->reshape({rows, WriteProposals::kColumns});
    if (top.size() > 1) top[1]->reshape(drops_small() ? Shape{rows, 1} : Shape{rows});
  }

  std::vector<AnchorSize> anchors_;
  Suppression suppression_{};
};

REGISTER_LAYER_CLASS(Proposal);

}  // namespace caffe

#endif
