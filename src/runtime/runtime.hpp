#pragma once

#include <map>

#include "runtime/variables.hpp"

namespace caffe {

// Runs any range of a net's layers, so that each blob then holds what it would layer by layer.
class Runtime {
 public:
  Runtime(BackendPtr backend, bool optimise, int layers);

  Variables& variables() { return variables_; }
  Faults& faults() { return context_.faults; }
  // Before the first pass.
  void set_workers(std::shared_ptr<const Workers> all) { context_.workers = std::move(all); }

  const LoweredPtr& layer(int index) const { return layers_[index]; }
  void set_layer(int index, LoweredPtr lowered);

  // These return when the work is done, and throw what its kernels have reported.
  void forward(int first, int last);
  // Downwards. Unless it `learns`, the parameters' gradients stay as they are.
  void backward(int first, int last, bool learns);
  // A routine has all the layers, or none if it has no passes.
  void run(const Routine& routine, Index times = 1);

  // The same without waiting or checking. `launched` counts the runs, also if reading data fails.
  void launch(const Routine& routine, Index times, Index& launched);

  std::vector<StageTime> profile(const Routine& routine);
  Explanation explain() const { return latest_ ? latest_->explain() : Explanation{}; }

 private:
  // A plan, and what it was made for.
  struct Job {
    SectionPtr section;
    Section::Visibility visible;
    GraphOptions options;
    std::shared_ptr<Plan> plan = {};
  };

  // Memory for a section's activations, and whose they are.
  struct Tape {
    Block block;
    std::weak_ptr<Entry> entry;
    std::weak_ptr<Plan> plan;
  };

  Job job_for(int first, int last, Purpose purpose);
  Job job_for(const Routine& routine);
  bool needs_any_size(int first, int last);
  Job forward_job(int first, int last);
  void backward_section(int first, int last, const EntryPtr& forward);
  void store_inputs(const Job& job, const Routine& routine);
  Frame& bind(Job& job, const Routine& routine);
  void execute(Job& job, const Routine& routine, const EntryPtr& followed, Index times,
               Index& launched);
  EntryPtr note_forward(const Job& job, Index passes);
  void note_layers(Entry& entry);
  EntryPtr note_backward(const Job& job, const EntryPtr& forward, bool follows_at_once);
  void update_held_views(const Section& section);
  void finish();

  const bool optimise_;
  Context context_;
  SectionCache sections_;
  Variables variables_;
  std::vector<LoweredPtr> layers_;
  std::vector<EntryPtr> last_forward_;  // for each layer
  std::map<int, Habit> cuts_;           // where backward passes start and end, by the layer after
  std::map<int, Tape> tapes_;           // by first layer
  bool learns_ = true;  // as the last backward pass did, which the next forward pass prepares for
  // For each layer on a GPU: the shapes that its kernels are compiled for, and how many passes in a
  // row have had others.
  std::vector<std::pair<LoweredPtr, int>> usual_;
  Block arena_;
  std::shared_ptr<Plan> latest_;
};

}  // namespace caffe
