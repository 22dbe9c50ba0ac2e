#include "runtime/runtime.hpp"

#include <algorithm>
#include <utility>

namespace caffe {
namespace {

// Calls visit(member, visible) for each that the routine's passes write.
void each_written(const Section& section, const Section::Visibility& visible,
                  const Routine& routine, auto visit) {
  for (size_t i = 0; i < visible.size(); ++i) {
    const Section::Member& member = section.members[i];
    if (member.written && (member.is_diff ? routine.backward : routine.forward))
      visit(member, visible[i]);
  }
}

// How many runs the sources can serve without reading again.
Index read_ahead(const Section& section, const Routine& routine) {
  Index ready = Shape::kMaxCount;
  for (Layer* source : section.sources) {
    if (routine.forward) ready = min(ready, source->prepare(routine.passes));
  }
  return ready / routine.passes;
}

}  // namespace

Runtime::Runtime(BackendPtr backend, bool optimise, int layers)
    : optimise_(optimise),
      context_{std::move(backend)},
      sections_(layers),
      variables_(context_, sections_),
      layers_(layers),
      last_forward_(layers),
      usual_(layers) {}

void Runtime::set_layer(int index, LoweredPtr lowered) {
  layers_[index] = std::move(lowered);
  last_forward_[index] = nullptr;
  usual_[index].second = 0;
}

// Only single passes store what the user is in the habit of looking at. So no look changes the bits
// of a solver's iterations or tests.
Runtime::Job Runtime::job_for(int first, int last, Purpose purpose) {
  Job job{sections_.find(first, std::span(layers_).subspan(first, last + 1 - first)),
          {},
          {optimise_ ? purpose : Purpose::kLiteral}};
  job.visible.reserve(job.section->members.size());
  for (const Section::Member& member : job.section->members) {
    Variable& variable = variables_[member.variable];
    const bool is_watched = purpose == Purpose::kPasses &&
                            (variable.wanted || variable.looks.is_strong() || variable.is_held());
    job.visible.push_back(job.options.purpose == Purpose::kLiteral || member.on_boundary ||
                          variable.is_pinned() || is_watched ||
                          (member.read && variable.state != Variable::kBlank));
  }
  return job;
}

Runtime::Job Runtime::job_for(const Routine& routine) {
  for (size_t l = 0; routine.forward && l < layers_.size(); ++l) {
    if (!layers_[l]->sizes_vary) continue;
    fail(layers_[l]->layer->spec().place,
         ": its tops' sizes depend on the data, so the net can run only one pass at a time");
  }
  return job_for(0, routine.forward ? int(layers_.size()) - 1 : -1,
                 routine.backward ? Purpose::kIteration : Purpose::kInference);
}

void Runtime::store_inputs(const Job& job, const Routine& routine) {
  std::vector<int> missing;
  for (size_t i = 0; i < job.visible.size(); ++i) {
    const Section::Member& member = job.section->members[i];
    const bool reads = member.is_diff    ? routine.backward && member.read
                       : routine.forward ? member.read
                                         : member.read_backward;
    if (reads && job.visible[i] && variables_[member.variable].state != Variable::kStored)
      missing.push_back(member.variable);
  }
  variables_.store(missing);
}

Frame& Runtime::bind(Job& job, const Routine& routine) {
  const Section& section = *job.section;
  if (!job.plan) job.plan = job.section->plan(job.visible, job.options, context_);
  Frame& frame = job.plan->frame(routine);
  const Index kept = job.plan->activations().bytes;
  Tape* const tape = routine.is_whole || kept > 0 ? &tapes_[section.first] : nullptr;
  if (routine.forward) {
    tapes_.erase(tapes_.upper_bound(section.first), tapes_.upper_bound(section.last()));
    if (tape) tape->entry = {};
  }
  try {
    frame.bind(variables_, routine.is_whole ? tape->block : arena_,
               kept > 0 ? tape->block.reserve(*context_.backend, kept) : nullptr);
  } catch (const OutOfMemory& error) {
    Index bytes = kept + frame.program().arena_bytes;
    for (const Program::Use& use : frame.program().body.uses)
      bytes += frame.program().slots[use.slot]->bytes;
    throw OutOfMemory(text(error.what(), ". This pass needs ", mebibytes(bytes),
                           " in all; try a smaller batch_size, with iter_size"));
  }
  return frame;
}

EntryPtr Runtime::note_forward(const Job& job, Index passes) {
  const Section& section = *job.section;
  const bool hides = std::ranges::count(job.visible, false) > 0;
  if (!optimise_ || !(hides || section.runs_backward)) return nullptr;
  const EntryPtr entry = std::make_shared<Entry>(Entry{.section = job.section,
                                                       .visible = job.visible,
                                                       .any_size = job.options.any_size,
                                                       .passes = passes});
  entry->variables.reserve(section.weights.size() + 2);
  for (const Section::Member& member : section.members) {
    if (member.read && !member.is_diff)
      entry->variables.emplace_back(member.variable,
                                    variables_.snapshot(member.variable, member.bytes));
  }
  note_layers(*entry);
  return entry;
}

void Runtime::note_layers(Entry& entry) {
  for (const Slot& slot : entry.section->weights)
    entry.variables.emplace_back(slot.variable, variables_.snapshot(slot.variable, slot.bytes));
  for (const BufferPtr& buffer : entry.section->state) entry.state.emplace_back(buffer);
}

EntryPtr Runtime::note_backward(const Job& job, const EntryPtr& forward, bool follows_at_once) {
  bool hides = false;
  each_written(*job.section, job.visible, Plan::kBackward,
               [&](auto&, bool visible) { hides |= !visible; });
  if (!hides) return nullptr;
  const EntryPtr entry = std::make_shared<Entry>(Entry{.section = job.section,
                                                       .visible = job.visible,
                                                       .any_size = job.options.any_size,
                                                       .forward = forward});
  for (size_t i = 0; i < job.visible.size(); ++i) {
    const Section::Member& member = job.section->members[i];
    if (job.visible[i] && (member.is_diff ? member.read : member.read_backward && !follows_at_once))
      entry->variables.emplace_back(member.variable,
                                    variables_.snapshot(member.variable, member.bytes));
  }
  if (!follows_at_once) note_layers(*entry);
  return entry;
}

void Runtime::execute(Job& job, const Routine& routine, const EntryPtr& followed, Index times,
                      Index& launched) {
  const Section& section = *job.section;
  const auto entries = std::span(last_forward_).subspan(section.first, section.layers.size());
  Frame& frame = bind(job, routine);
  if (routine.forward || routine.backward) latest_ = job.plan;

  // The entries that this supersedes go first, so that nothing is copied for their sake.
  each_written(section, job.visible, routine, [&](const Section::Member& member, bool visible) {
    variables_.begin_writing(member.variable, visible);
  });
  if (routine.forward) std::ranges::fill(entries, nullptr);

  EntryPtr forward = followed, backward;
  while (launched < times) {
    const Index left = times - launched, runs = min(left, read_ahead(section, routine));
    frame.run(runs - 1);
    launched += runs - 1;
    if (runs == left && routine.forward) forward = note_forward(job, routine.passes);
    if (runs == left && routine.backward) backward = note_backward(job, forward, routine.forward);
    frame.run();
    ++launched;
  }

  each_written(section, job.visible, routine, [&](const Section::Member& member, bool visible) {
    variables_.finish_writing(member.variable, visible          ? nullptr
                                               : member.is_diff ? backward
                                                                : forward);
  });
  if (routine.forward) std::ranges::fill(entries, forward);
}

void Runtime::finish() {
  if (context_.faults.has_checks()) context_.faults.raise_if_reported();
  context_.backend->synchronize();
}

// A GPU has kernels of their own for the first shapes that it runs, or for those that have since
// stayed a while. All others share one more set.
bool Runtime::needs_any_size(int first, int last) {
  constexpr int kPassesToStay = 100;
  bool differs = false;
  for (int l = first; context_.backend->is_gpu() && l <= last; ++l) {
    auto& [usual, passes] = usual_[l];
    if (!usual || (usual != layers_[l] && ++passes > kPassesToStay)) usual = layers_[l];
    differs |= usual != layers_[l];
  }
  return differs;
}

Runtime::Job Runtime::forward_job(int first, int last) {
  Job job = job_for(first, last, Purpose::kPasses);
  job.options.learns = learns_;
  job.options.any_size = needs_any_size(first, last);
  return job;
}

// The plan is cut where backward passes keep starting or ending, so that they find their own tapes.
void Runtime::forward(int first, int last) {
  variables_.begin_run();
  std::vector<Job> pieces;
  for (auto cut = cuts_.upper_bound(first); cut != cuts_.end() && cut->first <= last;) {
    if (cut->second.is_strong())
      pieces.push_back(forward_job(std::exchange(first, cut->first), cut->first - 1));
    cut->second.pass();
    cut = cut->second.is_forgotten() ? cuts_.erase(cut) : std::next(cut);
  }
  pieces.push_back(forward_job(first, last));
  // So that none runs unless all have their memory.
  for (Job& later : std::span(pieces).subspan(1)) bind(later, Plan::kForward);
  for (Job& job : pieces) {
    store_inputs(job, Plan::kForward);
    Index launched = 0;
    execute(job, Plan::kForward, nullptr, 1, launched);
    if (const int start = job.section->first; job.plan->activations().bytes > 0)
      tapes_[start].entry = last_forward_[start], tapes_[start].plan = job.plan;
  }
  finish();
}

void Runtime::backward_section(int first, int last, const EntryPtr& forward) {
  Job job = job_for(first, last, forward ? Purpose::kPasses : Purpose::kLiteral);
  if (!job.section->runs_backward) return;
  job.options.learns = learns_;
  for (int l = first; l <= last; ++l)
    job.options.any_size |= usual_[l].first && usual_[l].first != layers_[l];
  if (forward) job.options.any_size = forward->any_size;
  for (size_t i = 0; forward && i < job.visible.size(); ++i) {
    // The user may have changed any data that is not just as the forward pass left it.
    const Section::Member& member = job.section->members[i];
    job.visible[i] |= !member.is_diff && variables_[member.variable].source != forward;
    job.visible[i] |= forward->section == job.section && forward->visible[i];
  }
  store_inputs(job, Plan::kBackward);
  job.plan = job.section->plan(job.visible, job.options, context_);
  if (const Index bytes = job.plan->activations().bytes) {
    Tape& tape = tapes_[first];
    if (tape.entry.lock() != forward || tape.plan.lock() != job.plan) {
      tape.entry = {};
      Replay(context_, sections_)
          .restore(*forward, *job.section, *job.plan, tape.block.reserve(*context_.backend, bytes));
      tape.entry = forward, tape.plan = job.plan;
    }
  }
  Index launched = 0;
  execute(job, Plan::kBackward, forward, 1, launched);
}

// In pieces, each of layers that last ran forward together.
void Runtime::backward(int first, int last, bool learns) {
  learns_ = learns;
  variables_.begin_run();
  if (optimise_) cuts_[first + 1].note(), cuts_[last].note();
  for (int top = first, bottom; top >= last; top = bottom - 1) {
    for (bottom = top; bottom > last && last_forward_[bottom - 1] == last_forward_[top];) --bottom;
    backward_section(bottom, top, EntryPtr(last_forward_[top]));
  }
  finish();
}

void Runtime::update_held_views(const Section& section) {
  std::vector<int> held;
  for (const Section::Member& member : section.members) {
    Variable& variable = variables_[member.variable];
    if (variable.state == Variable::kVirtual && variable.is_held()) held.push_back(member.variable);
  }
  variables_.store(held);
  for (const int variable : held) variables_.expose(variable);
}

void Runtime::launch(const Routine& routine, Index times, Index& launched) {
  if (times == 0) return;
  variables_.begin_run();
  Job job = job_for(routine);
  store_inputs(job, routine);
  execute(job, routine, nullptr, times, launched);
  update_held_views(*job.section);
}

void Runtime::run(const Routine& routine, Index times) {
  Index launched = 0;
  launch(routine, times, launched);
  finish();
}

std::vector<StageTime> Runtime::profile(const Routine& routine) {
  run(routine);
  Job job = job_for(routine);
  read_ahead(*job.section, routine);
  return bind(job, routine).profile();
}

}  // namespace caffe
