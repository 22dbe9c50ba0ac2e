#include "layers/detection/suppression.hpp"

namespace caffe {

enum class BoxCode { kCorner, kCentreSize, kCornerSize };

// A list is one class of one image.
struct PriorPredictions {
  CAFFE_KERNEL;
  Index priors;
  int classes, background;
  BoxCode code;
  bool shares_location, clips;
  const float *offsets, *scores, *prior_boxes;
  const float* variances;  // null if the offsets include them

  CAFFE_INLINE Index size(Index list) const {
    return modulo(list, classes) == background ? 0 : priors;
  }

  CAFFE_INLINE float score(Index list, Index prior) const { return scores[place(list, prior)]; }

  CAFFE_INLINE Corners box(Index list, Index prior) const {
    const Index own =
        shares_location ? quotient(list, classes) * priors + prior : place(list, prior);
    const auto moved = [&](int i) {
      return offsets[4 * own + i] * (variances ? variances[4 * prior + i] : 1);
    };
    const float* const given = prior_boxes + 4 * prior;
    Corners result;
    decode(given[0], given[2], moved(0), moved(2), result.left, result.right);
    decode(given[1], given[3], moved(1), moved(3), result.top, result.bottom);
    return result;
  }

  CAFFE_INLINE Index place(Index list, Index prior) const {
    return (quotient(list, classes) * priors + prior) * classes + modulo(list, classes);
  }

  // One axis of a box.
  CAFFE_INLINE void decode(float start, float end, float first, float second, float& low,
                           float& high) const {
    const float size = end - start;
    if (code == BoxCode::kCentreSize) {
      const float centre = (start + end) / 2 + first * size, half = size * expf(second) / 2;
      low = centre - half, high = centre + half;
    } else {
      const float unit = code == BoxCode::kCorner ? 1 : size;
      low = start + first * unit, high = end + second * unit;
    }
    if (clips) low = min(max(low, 0.f), 1.f), high = min(max(high, 0.f), 1.f);
  }
};

// Finds how many boxes of each class are among an image's best. A lower label wins a tie.
struct ShareOutDetections {
  CAFFE_KERNEL;
  int classes;
  Index most;
  KeptBoxes<const float> kept;
  const int* kept_counts;
  int *shares, *totals;

  template <class Team>
  CAFFE_INLINE void operator()(Index image, Team team) const {
    const Index first = image * classes;
    int own = 0;
    for (int c = team.rank; c < classes; c += team.size) own += kept_counts[first + c];
    const Index total = Index(team.sum(float(own)));
    if (team.rank == 0) totals[image] = int(min(total, most));
    for (int c = team.rank; c < classes; c += team.size)
      shares[first + c] = total > most ? 0 : kept_counts[first + c];
    for (Index taken = 0; total > most && taken < most; ++taken) {
      float best = kLowestScore;
      int label = classes;
      for (int c = team.rank; c < classes; c += team.size) {
        if (shares[first + c] == kept_counts[first + c]) continue;
        const float score = kept.score(first + c, shares[first + c]);
        if (score > best) best = score, label = c;
      }
      const float winner = -team.max(-float(best == team.max(best) ? label : classes));
      if (float(label) == winner) ++shares[first + label];
    }
  }
};

struct WriteDetections {
  CAFFE_KERNEL;
  static constexpr int kColumns = 7;
  Index images;
  KeptBoxes<const float> kept;
  int classes;
  const int *shares, *totals;
  float* to;
  int* row_count;

  template <class Team>
  CAFFE_INLINE void operator()(Index, Index image, Index label, Team team) const {
    const Index list = image * classes + label;
    if (label == 0 && team.rank == 0) finish(image);
    if (shares[list] == 0) return;
    const Index start = sum(totals, image) + sum(shares + image * classes, label);
    for (Index i = team.rank; i < shares[list]; i += team.size) {
      float* const row = to + (start + i) * kColumns;
      row[0] = float(image), row[1] = float(label), row[2] = kept.score(list, i);
      kept.copy_corners(list, i, row + 3);
    }
  }

  // A batch with no detections has a row for each image that says so.
  CAFFE_INLINE void finish(Index image) const {
    const Index rows = sum(totals, images);
    if (image == 0) *row_count = int(rows > 0 ? rows : images);
    for (int i = 0; rows == 0 && i < kColumns; ++i)
      to[image * kColumns + i] = i ? -1 : float(image);
  }

  static CAFFE_INLINE Index sum(const int* counts, Index size) {
    int total = 0;
    for (Index i = 0; i < size; ++i) total += counts[i];
    return total;
  }
};

}  // namespace caffe

#ifndef CAFFE_DEVICE_CODE

#include "caffe/varying_size.hpp"

namespace caffe {

// SSD's last layer. A row of its top is an image, a label, a score and a box.
class DetectionOutputLayer : public VaryingSizeLayer {
 public:
  LayerTraits traits() const override {
    return {.bottoms = {3, Arity::kAny}, .differentiable_bottoms = 0};
  }

  void setup(const Blobs& bottom, const Blobs&) override {
    require(bottom.size() <= 4, "DetectionOutput takes 3 or 4 bottoms, not ", bottom.size(),
            ". The one with 5 is from RefineDet (sfzhang15/RefineDet), which qcaffe does not have");
    classes_ = own().integer("num_classes");
    require(classes_ > 0, "num_classes is missing or zero");
    require(classes_ <= 1 << 24, "num_classes ", classes_, " is over the limit of 2^24");
    rule_ = {nms().real("nms_threshold"), nms().real("eta"), 0};
    require(rule_.threshold >= 0, "nms_threshold cannot be negative");
    require(rule_.eta > 0 && rule_.eta <= 1, "eta must be above 0 and at most 1, not ", rule_.eta);
  }

  void reshape(const Blobs& bottom, const Blobs& top) override {
    const Shape &offsets = bottom[0]->shape(), &scores = bottom[1]->shape(),
                &boxes = bottom[2]->shape();
    require(boxes.axes() >= 3 && boxes[0] > 0 && boxes[1] >= 1 + has_variances() &&
                boxes.count(2) % 4 == 0,
            "the priors must have shape (1, 2, 4 x boxes), not ", boxes);
    priors_ = boxes.count(2) / 4, images_ = offsets.size_or_one(0);
    require_few_boxes(priors_);
    const Index each = own().flag("share_location") ? 4 : 4 * classes_;
    require(offsets.count(1) == priors_ * each, priors_, " priors need ", priors_ * each,
            " offsets for each image, but the first bottom has shape ", offsets);
    require(scores.size_or_one(0) == images_ && scores.count(1) == priors_ * classes_, priors_,
            " priors and num_classes ", classes_, " need scores of shape ",
            Shape{images_, priors_ * classes_}, ", but the second bottom has shape ", scores);

    considered_ = limited(priors_, nms().has("top_k") ? nms().integer("top_k") : -1);
    most_in_image_ = limited(classes_ * considered_, own().integer("keep_top_k"));
    require(most_in_image_ <= 1 << 24, "an image could have over 2^24 detections. Give keep_top_k");
    reserve_rows(top, images_ * max(most_in_image_, 1));
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Index lists = images_ * classes_, most_kept = min(considered_, most_in_image_);
    const float threshold =
        own().has("confidence_threshold") ? own().real("confidence_threshold") : kLowestScore;
    const auto [kept, counts] =
        Suppression{lists, priors_, max(threshold, kLowestScore), considered_, most_kept, rule_}
            .record(recorder, predictions(ports));
    int *const shares = recorder.scratch<int>(lists), *const totals =
                                                          recorder.scratch<int>(images_);
    recorder.map(images_,
                 ShareOutDetections{int(classes_), most_in_image_, kept, counts, shares, totals},
                 classes_, classes_ * most_kept);
    recorder.map(Extent{1, images_, classes_},
                 WriteDetections{images_, kept, int(classes_), shares, totals, ports.top[0].data,
                                 row_count(recorder)},
                 max(most_kept, 1));
  }

 private:
  const Params& own() const { return params().message("detection_output_param"); }
  const Params& nms() const { return own().message("nms_param"); }
  bool has_variances() const { return !own().flag("variance_encoded_in_target"); }
  static Index limited(Index count, Index limit) { return limit < 0 ? count : min(count, limit); }

  void shape_tops(const Blobs& top, Index rows) const override {
    top[0]->reshape({1, 1, rows, WriteDetections::kColumns});
  }

  PriorPredictions predictions(const Ports& ports) const {
    const std::string& code = own().string("code_type");
    const float* const boxes = ports.bottom[2].data;
    return {.priors = priors_,
            .classes = int(classes_),
            .background = int(own().integer("background_label_id")),
            .code = code == "CORNER"        ? BoxCode::kCorner
                    : code == "CENTER_SIZE" ? BoxCode::kCentreSize
                                            : BoxCode::kCornerSize,
            .shares_location = own().flag("share_location"),
            .clips = own().flag("clip"),
            .offsets = ports.bottom[0].data,
            .scores = ports.bottom[1].data,
            .prior_boxes = boxes,
            .variances = has_variances() ? boxes + 4 * priors_ : nullptr};
  }

  Index classes_ = 0, images_ = 0, priors_ = 0, considered_ = 0, most_in_image_ = 0;
  OverlapRule rule_{};
};

REGISTER_LAYER_CLASS(DetectionOutput);

}  // namespace caffe

#endif
