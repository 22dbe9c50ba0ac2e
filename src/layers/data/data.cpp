#include "layers/data/augmentation.hpp"

#ifndef CAFFE_DEVICE_CODE
#include <algorithm>
#include <utility>
#endif

namespace caffe {

struct Transform {
  Index height, width, pad;
  bool random_crop, mirror;
  const float* scales;  // for each channel
  Input mean;
};

// Writes some rows of one image. Padding is zero after the mean has been subtracted.
struct AssembleBatch {
  CAFFE_KERNEL;
  Batch batch;
  StoredArrays stored;
  bool is_gathered;  // `stored` holds just this batch
  Transform transform;
  Index band;
  Tensor<float> images;
  const float* stored_labels = nullptr;
  float* labels = nullptr;

  CAFFE_INLINE Index crop_offset(Index size, Index crop, Random random, int key) const {
    const Index room = size + 2 * transform.pad - crop;
    return (transform.random_crop ? random.below(room + 1, key) : room / 2) - transform.pad;
  }

  template <class Team>
  CAFFE_INLINE void operator()(Index, Index item, Index part, Team team) const {
    const Index record = batch.record(item);
    if (labels && part == 0 && team.rank == 0) labels[item] = stored_labels[record];
    const Random random = batch.draws(item);
    const Index top = crop_offset(stored.height, transform.height, random, 0);
    const Index left = crop_offset(stored.width, transform.width, random, 1);
    const bool flip = transform.mirror && random.below(2, 2);

    for (Index y = part * band; y < min((part + 1) * band, transform.height); ++y) {
      for (Index c = 0; c < stored.channels; ++c) {
        for (Index first = 0; first < transform.width; first += team.size) {
          const Index x = min(first + team.rank, transform.width - 1);  // spare lanes repeat
          const Index column = left + (flip ? transform.width - 1 - x : x);
          images.data[images.offset(item, y * transform.width + x, c)] =
              value(is_gathered ? item : record, c, y + top, column);
        }
      }
    }
  }

  CAFFE_INLINE float value(Index record, Index c, Index y, Index x) const {
    if (transform.pad > 0 && (y < 0 || y >= stored.height || x < 0 || x >= stored.width)) return 0;
    const Index pixel = y * stored.width + x;
    const Input& mean = transform.mean;
    return (stored.at(record, c, pixel) - read_constant(mean.data + mean.offset(0, pixel, c))) *
           read_constant(transform.scales + c);
  }
};

#ifndef CAFFE_DEVICE_CODE

class DataLayer : public Layer {
 public:
  LayerTraits traits() const override { return {{0, 0}, {1, Arity::kAny}}; }
  OperatorTraits operator_traits() const override {
    // The rows of a mask are its blob's channels.
    return {.any_layout = std::ranges::none_of(source().others, [&](const Shape& other) {
              return other.size() == 2 && follows_image(other);
            })};
  }

  void setup(const Blobs&, const Blobs& top) override {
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
    if (phase() == Phase::kTrain) read_augmentation(params().message("transform_param"));
    arrays_ = std::ssize(top) - blending_.mixes();
    require(arrays_ <= 1 + std::ssize(source().others), "there are ", arrays_,
            " tops, but each record has only ", 1 + source().others.size(), " arrays");
  }

  bool needs_reshape() override {
    if (!source().shape_of) return false;
    const Cursor now = *cursor()->read<Cursor>();
    const Shape next = source().shape_of(order_.at(now.in_sequence(0, 1), now.seed));
    return std::exchange(shape_, next) != next;
  }

  void reshape(const Blobs&, const Blobs& top) override {
    read_transform(params().message("transform_param"));
    top[0]->reshape(top_shape(shape_), {.colour = source().colour});
    for (Index i = 1; i < arrays_; ++i) top[i]->reshape(top_shape(source().others[i - 1]));
    if (blending_.mixes()) top.back()->reshape({batch_, 2});
    if (source().pixels) return;
    const Index batch_bytes = batch_ * source().bytes_of(shape_);
    const Index label_floats = batch_ * source().label_floats();
    const Index fitting = min(kWindowBytes / (batch_bytes + 4 * label_floats),
                              min(kWindowRecords, source().count) / batch_);
    window_batches_ = source().shape_of ? 1 : max(fitting, spec().passes_at_once);
    if (pixels_ && pixels_->bytes() >= window_batches_ * batch_bytes) return;
    pixels_ = std::make_shared<Buffer>(window_batches_ * batch_bytes);
    labels_ = make_buffer(window_batches_ * label_floats);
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
      Cursor next = now;
      next.passes += window_batches_ / least * least;
      source().read(picks(now), picks(next), pixels_->overwrite<void>(), labels_->overwrite());
      *window_start_->overwrite<Int64>() = now.passes;
      window_ = now;
    }
    return window_.passes + window_batches_ - now.passes;
  }

  void forward(Recorder& recorder, const Ports& ports) const override {
    Cursor* const place = recorder.use<Cursor>(cursor());
    const Batch batch{order_, batch_, place, recorder.use<Int64>(window_start_)};
    const float* const labels = recorder.use(labels_);
    const StoredArrays stored = as_images(recorder.use<void>(pixels_));
    const Tensor<float> images = tensor_of(ports.top[0], stored);
    const Index pixels = transform_.height * transform_.width;
    const Tensor<float> plain =
        blends() ? Tensor<float>{recorder.scratch(ports.top[0].count()), stored.channels,
                                 stored.channels * pixels, pixels, 1}
                 : images;

    Transform transform = transform_;
    transform.mean.data = recorder.use(mean_);
    transform.scales = recorder.constant(scales_);
    const bool has_one_label = arrays_ == 2 && source().label_floats() == 1;
    assemble(recorder, {.batch = batch,
                        .stored = jitters() ? jittered(recorder, batch, stored) : stored,
                        .is_gathered = jitters(),
                        .transform = transform,
                        .band = 0,
                        .images = plain,
                        .stored_labels = labels,
                        .labels = has_one_label ? ports.top[1].data : nullptr});
    if (!has_one_label) assemble_others(recorder, ports, batch, labels);
    if (blends()) {
      DrawnBlend* const drawn = recorder.scratch<DrawnBlend>(batch_);
      const int width = int(transform.width);
      recorder.map(batch_,
                   DrawBlend{batch, blending_, int(transform.height), width, labels, drawn,
                             blending_.mixes() ? ports.top.back().data : nullptr},
                   1, 500);
      recorder.map(Extent{1, batch_, transform.height},
                   BlendImages{batch_, width, drawn, plain.readonly(), images}, width,
                   2 * width * stored.channels);
    }
    recorder.map(1, AdvanceCursor{place});
  }

 private:
  static constexpr Index kWindowBytes = 32 << 20, kWindowRecords = 4096;
  static constexpr Cursor kNoWindow{0, Int64(1) << 62};

  const Records& source() const { return *spec().records; }

  virtual bool is_list() const { return false; }

  Records::Picks picks(Cursor place) const {
    Records::Picks result;
    for (const Int64 end = place.passes + window_batches_; place.passes < end; ++place.passes) {
      const Batch batch{order_, batch_, &place, nullptr};
      for (Index item = 0; item < batch_; ++item) {
        // The same bits from which AssembleBatch would take the crop's offsets.
        const Random random = batch.draws(item);
        result.emplace_back(batch.record(item),
                            random.fork(0).state >> 32 << 32 | random.fork(1).state >> 32);
      }
    }
    return result;
  }

  bool jitters() const {
    return jitter_.brightness + jitter_.contrast + jitter_.saturation + jitter_.hue > 0;
  }
  bool blends() const { return blending_.mixes() || blending_.erase_probability > 0; }

  // Whether an array has the image's height and width, and so is cropped and mirrored with it.
  bool follows_image(const Shape& array) const {
    const int axes = int(array.size());
    return shape_.size() == 3 && (axes == 2 || axes == 3) && array[axes - 2] == shape_[1] &&
           array[axes - 1] == shape_[2];
  }

  Shape top_shape(const Shape& array) const {
    std::vector<Index> sizes{batch_};
    sizes.insert(sizes.end(), array.begin(), array.end());
    if (follows_image(array)) sizes.end()[-2] = transform_.height, sizes.back() = transform_.width;
    return sizes;
  }

  // Any array can be read as channels, rows and columns. A vector is fastest as one row.
  static StoredArrays as_images(const void* values, bool floats, Index stride, const Shape& array,
                                bool has_channels) {
    const Index channels = has_channels ? array[0] : 1;
    const Index width = std::ssize(array) > has_channels ? array.back() : 1;
    return {values, floats, stride, channels, array.count() / (channels * width), width};
  }

  StoredArrays as_images(const void* pixels) const {
    const Params& own = params().message("transform_param");
    const bool varies = own.size("mean_value") > 1 || own.size("std_value") > 1;
    return as_images(pixels, source().floats, shape_.count(), shape_,
                     shape_.size() > 1 || (varies && !shape_.empty()));
  }

  static Tensor<float> tensor_of(const Port& top, const StoredArrays& stored) {
    return top.write_data({stored.channels, top.shape.count(1) / stored.channels}).tensor;
  }

  void assemble(Recorder& recorder, AssembleBatch step) const {
    // Finding an image is worth repeating for each row only where threads are plentiful.
    step.band = recorder.backend()->is_gpu() ? 1 : 32;
    const Index rows = min(step.band, step.transform.height), width = step.transform.width;
    recorder.map(Extent{1, batch_, ceil_div(step.transform.height, rows)}, step, width,
                 2 * step.band * width * step.stored.channels);
  }

  void assemble_others(Recorder& recorder, const Ports& ports, const Batch& batch,
                       const float* values) const {
    for (Index i = 1; i < arrays_; values += source().others[i++ - 1].count()) {
      const Shape& array = source().others[i - 1];
      const bool follows = follows_image(array);
      const StoredArrays stored =
          as_images(values, true, source().label_floats(), array, array.size() > (follows ? 2 : 1));
      Transform transform = follows ? transform_ : Transform{};
      if (!follows) transform.height = stored.height, transform.width = stored.width;
      transform.mean = {recorder.constant(std::vector{0.f}), stored.channels, 0, 0, 0};
      transform.scales = recorder.constant(std::vector<float>(stored.channels, 1));
      assemble(recorder, {batch, stored, false, transform, 0, tensor_of(ports.top[i], stored)});
    }
  }

  StoredArrays jittered(Recorder& recorder, const Batch& batch, StoredArrays stored) const {
    const Index last = stored.channels - 1, red = source().colour == ColourOrder::kBgr ? last : 0;
    const Pictures pictures{stored, red, last / 2, last - red, source().white};
    DrawnJitter* const drawn = recorder.scratch<DrawnJitter>(batch_);
    float* const values = recorder.scratch(batch_ * stored.stride);
    const Index part = min(pictures.pixels(), JitterColours::kPart);
    recorder.map(batch_, DrawJitter{batch, pictures, jitter_, drawn}, pictures.pixels(),
                 2 * pictures.pixels());
    recorder.map(Extent{1, batch_, ceil_div(pictures.pixels(), part)},
                 JitterColours{pictures, drawn, values}, part, 8 * part);
    stored.values = values, stored.floats = true;
    return stored;
  }

  void read_augmentation(const Params& own) {
    const auto within = [&](const char* name, float most) {
      require(own.real(name) >= 0 && own.real(name) <= most, name, " must be 0 to ", most, ", not ",
              own.real(name));
      return own.real(name);
    };
    jitter_ = {within("brightness", 100), within("contrast", 100), within("saturation", 100),
               within("hue", 0.5f)};
    blending_ = {within("erase_probability", 1), within("mixup_alpha", 1000),
                 within("cutmix_alpha", 1000)};
    require(!jitters() || (shape_.size() == 3 && (shape_[0] == 1 || shape_[0] == 3)),
            "colour jitter needs images of 1 or 3 channels, not records of shape ", shape_);
    require(!jitters() || source().white > 0,
            "colour jitter needs pixels that are bytes, or numbers from 0 to 1");
    require(shape_.size() == 3 || blending_.erase_probability + blending_.cutmix_alpha == 0,
            "erasing and cutmix need images, not records of shape ", shape_);
    require(!blending_.mixes() || source().label_floats() == 1,
            "mixup and cutmix need one class label for each record, and no other arrays");
    require(!blending_.mixes() || batch_ > 1, "mixup and cutmix need a batch_size of at least 2");
  }

  void read_transform(const Params& own) {
    const StoredArrays stored = as_images(nullptr);
    const Shape shape{stored.channels, stored.height, stored.width};
    const Index crop = own.integer("crop_size"), pad = own.integer("pad");
    if (crop || pad || own.flag("mirror")) {
      require(shape_.size() == 3, "crop_size, pad and mirror need images, not records of shape ",
              shape_);
      for (Index i = 1; i < arrays_; ++i) {
        const Shape& other = source().others[i - 1];
        require(other.count(1) == 1 || follows_image(other), "an array of shape ", other,
                " cannot be cropped or mirrored with images of shape ", shape_);
      }
    }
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
  Index arrays_ = 0;  // the tops, without the one that tells the loss of mixed labels
  Jitter jitter_{};
  Blending blending_{};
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
