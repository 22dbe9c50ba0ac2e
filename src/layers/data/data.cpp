#include "caffe/layer.hpp"

#ifndef CAFFE_DEVICE_CODE
#include <utility>
#endif

namespace caffe {

// Which record stands at each position of the endless sequence that batches are cut from.
struct RecordOrder {
  Int64 count;
  bool shuffle;
  Index skip_below;  // the sequence starts at a random position below this

  CAFFE_INLINE Int64 at(Int64 position, UInt64 seed) const {
    if (skip_below > 0) position += Random{seed}.below(skip_below, 2);
    const Int64 epoch = position / count, index = position - epoch * count;
    return shuffle ? Random{seed}.fork(0).fork(epoch).permute(index, count) : index;
  }
};

CAFFE_INLINE Random transform_draws(UInt64 seed, Int64 position) {
  return Random{seed}.fork(1).fork(position);
}

// Records in memory: all of them, or those of the positions from *first_position on.
struct StoredRecords {
  const void* pixels;
  const float* labels;
  const Int64* first_position;
  bool floats;
  Index channels, height, width;
};

struct Transform {
  Index height, width, pad;
  bool random_crop, mirror;
  const float* scales;  // for each channel
  Input mean;
};

// Writes some rows of one image. Padding is zero after the mean has been subtracted.
struct AssembleBatch {
  CAFFE_KERNEL;
  StoredRecords records;
  RecordOrder order;
  Transform transform;
  Index batch, band;
  const Cursor* cursor;
  Tensor<float> images;
  float* labels;

  CAFFE_INLINE Index crop_offset(Index size, Index crop, Random random, int key) const {
    const Index room = size + 2 * transform.pad - crop;
    return (transform.random_crop ? random.below(room + 1, key) : room / 2) - transform.pad;
  }

  template <class Team>
  CAFFE_INLINE void operator()(Index, Index item, Index part, Team team) const {
    const Int64 position = cursor->passes * batch + item;
    const Index record = records.first_position ? position - *records.first_position
                                                : order.at(position, cursor->seed);
    if (labels && part == 0 && team.rank == 0) labels[item] = records.labels[record];
    const Random random = transform_draws(cursor->seed, position);
    const Index top = crop_offset(records.height, transform.height, random, 0);
    const Index left = crop_offset(records.width, transform.width, random, 1);
    const bool flip = transform.mirror && random.below(2, 2);

    for (Index y = part * band; y < min((part + 1) * band, transform.height); ++y) {
      for (Index c = 0; c < records.channels; ++c) {
        for (Index first = 0; first < transform.width; first += team.size) {
          const Index x = min(first + team.rank, transform.width - 1);  // spare lanes repeat
          const Index column = left + (flip ? transform.width - 1 - x : x);
          images.data[images.offset(item, y * transform.width + x, c)] =
              value(record, c, y + top, column);
        }
      }
    }
  }

  CAFFE_INLINE float value(Index record, Index c, Index y, Index x) const {
    if (transform.pad > 0 && (y < 0 || y >= records.height || x < 0 || x >= records.width))
      return 0;
    const Index at = ((record * records.channels + c) * records.height + y) * records.width + x;
    const float pixel = records.floats
                            ? read_constant(static_cast<const float*>(records.pixels) + at)
                            : read_constant(static_cast<const unsigned char*>(records.pixels) + at);
    const Input& mean = transform.mean;
    return (pixel - read_constant(mean.data + mean.offset(0, y * records.width + x, c))) *
           read_constant(transform.scales + c);
  }
};

#ifndef CAFFE_DEVICE_CODE

class DataLayer : public Layer {
 public:
  LayerTraits traits() const override { return {{0, 0}, {1, 2}}; }
  OperatorTraits operator_traits() const override { return {.any_layout = true}; }

  void setup(const Blobs&, const Blobs&) override {
    const Params& own = params().message(is_list() ? "image_data_param" : "data_param");
    batch_ = own.integer("batch_size");
    require(batch_ > 0, "batch_size is missing or zero");
    const bool shuffles = own.has("shuffle") ? own.flag("shuffle")
                                             : source().sorted_by_class && phase() == Phase::kTrain;
    order_ = {source().count, shuffles, own.integer("rand_skip")};
    create_cursor();
    shape_ = source().shape;
    pixels_ = source().pixels;
    labels_ = source().labels;
  }

  bool needs_reshape() override {
    if (!source().shape_of) return false;
    const Cursor now = *cursor()->read<Cursor>();
    const Shape next = source().shape_of(order_.at(now.passes, now.seed));
    return std::exchange(shape_, next) != next;
  }

  void reshape(const Blobs&, const Blobs& top) override {
    read_transform(params().message("transform_param"));
    top[0]->reshape({batch_, shape_[0], transform_.height, transform_.width},
                    {.colour = source().colour});
    if (top.size() > 1) top[1]->reshape({batch_});
    if (source().pixels) return;
    const Index batch_bytes = batch_ * source().bytes_of(shape_);
    const Index fitting =
        min(kWindowBytes / batch_bytes, min(kWindowRecords, source().count) / batch_);
    window_batches_ = source().shape_of ? 1 : max(fitting, spec().passes_at_once);
    if (pixels_ && pixels_->bytes() >= window_batches_ * batch_bytes) return;
    pixels_ = std::make_shared<Buffer>(window_batches_ * batch_bytes);
    labels_ = make_buffer(window_batches_ * batch_);
    window_start_ = make_buffer<Int64>(1);
    window_ = kNoWindow;
  }

  std::vector<BufferPtr> read_ahead() const override {
    if (source().pixels) return {};
    return {pixels_, labels_, window_start_};
  }

  // A source that is not resident is read a window of batches at a time.
  Index prepare(Index least) override {
    if (source().pixels) return Layer::prepare(least);
    const Cursor now = *cursor()->read<Cursor>();
    if (now.seed != window_.seed || now.passes < window_.passes ||
        now.passes + least > window_.passes + window_batches_) {
      window_ = kNoWindow;  // in case the read fails
      const Cursor next{now.seed, now.passes + window_batches_ / least * least};
      source().read(picks(now), picks(next), pixels_->overwrite<void>(), labels_->overwrite());
      *window_start_->overwrite<Int64>() = now.passes * batch_;
      window_ = now;
    }
    return window_.passes + window_batches_ - now.passes;
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    const Shape& shape = shape_;
    const StoredRecords records{recorder.use<void>(pixels_),
                                recorder.use(labels_),
                                recorder.use<Int64>(window_start_),
                                source().floats,
                                shape[0],
                                shape[1],
                                shape[2]};
    Transform transform = transform_;
    transform.mean.data = recorder.use(mean_);
    transform.scales = recorder.constant(scales_);
    Cursor* const place = recorder.use<Cursor>(cursor());
    // Finding an image is worth repeating for each row only where threads are plentiful.
    const Index band = recorder.backend()->is_gpu() ? 1 : 32;
    recorder.map(Extent{1, batch_, ceil_div(transform.height, band)},
                 AssembleBatch{records, order_, transform, batch_, band, place,
                               ports.top[0].write_data().tensor,
                               ports.top.size() > 1 ? ports.top[1].data : nullptr},
                 transform.width, 2 * band * transform.width * shape[0]);
    recorder.map(1, AdvanceCursor{place});
  }

 private:
  static constexpr Index kWindowBytes = 32 << 20, kWindowRecords = 4096;
  static constexpr Cursor kNoWindow{0, Int64(1) << 62};

  const Records& source() const { return *spec().records; }

  virtual bool is_list() const { return false; }

  Records::Picks picks(Cursor start) const {
    Records::Picks result;
    for (Int64 i = start.passes * batch_; i < (start.passes + window_batches_) * batch_; ++i) {
      // The same bits from which AssembleBatch would take the crop's offsets.
      const Random random = transform_draws(start.seed, i);
      result.emplace_back(order_.at(i, start.seed),
                          random.fork(0).state >> 32 << 32 | random.fork(1).state >> 32);
    }
    return result;
  }

  void read_transform(const Params& own) {
    const Shape& shape = shape_;
    const Index crop = own.integer("crop_size"), pad = own.integer("pad");
    require(crop <= min(shape[1], shape[2]) + 2 * pad, "crop_size ", crop,
            " is larger than the images, of shape ", shape);
    std::vector<float> mean = spec().file_values;
    const int values = own.size("mean_value");
    require(mean.empty() || std::ssize(mean) == shape.count(),
            "the mean does not fit an image of shape ", shape);
    require(mean.empty() || values == 0, "give mean_file or mean_value, not both");
    require(values <= 1 || values == shape[0], "there are ", values, " mean_value entries for ",
            shape[0], " channels");
    const Input layout = mean.empty() ? Input{nullptr, shape[0], 0, values > 1, 0}
                                      : Input{nullptr, shape[0], 0, shape.count(1), 1};
    for (int i = 0; i < values; ++i) mean.push_back(own.real("mean_value", i));
    mean_ = make_buffer(max(std::ssize(mean), 1));
    std::copy(mean.begin(), mean.end(), mean_->write());
    transform_ = {crop ? crop : shape[1],
                  crop ? crop : shape[2],
                  pad,
                  phase() == Phase::kTrain,
                  own.flag("mirror"),
                  nullptr,
                  layout};

    const int deviations = own.size("std_value");
    require(deviations <= 1 || deviations == shape[0], "there are ", deviations,
            " std_value entries for ", shape[0], " channels");
    scales_.assign(shape[0], own.real("scale"));
    for (int c = 0; deviations > 0 && c < shape[0]; ++c) {
      require(own.real("std_value", c % deviations) > 0, "std_value must be positive");
      scales_[c] /= own.real("std_value", c % deviations);
    }
  }

  Shape shape_;  // of a record
  Index batch_ = 0, window_batches_ = 0;
  RecordOrder order_{};
  Transform transform_{};
  std::vector<float> scales_;
  BufferPtr pixels_, labels_, mean_, window_start_;
  Cursor window_ = kNoWindow;
};

class ImageDataLayer : public DataLayer {
  bool is_list() const override { return true; }
};

REGISTER_LAYER_CLASS(Data);
REGISTER_LAYER_CLASS(ImageData);

#endif

}  // namespace caffe
