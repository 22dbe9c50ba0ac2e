#include "backend/cpu/thread_pool.hpp"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace caffe::cpu {
namespace {

// Denormal numbers are very slow, and decaying momentum makes many.
class FlushDenormals {
#ifdef __x86_64__
 public:
  FlushDenormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#endif
};

class Pool {
 public:
  void run(int threads, const std::function<void(int)>& work) {
    const std::unique_lock turn(turn_, std::try_to_lock);
    if (!turn) return work(0);
    while (workers_ + 1 < threads) start_worker(++workers_);
    work_ = &work;
    threads_ = threads;
    ++job_;
    open_ = true;
    if (sleepers_ > 0) {
      const std::lock_guard lock(sleep_);
      wake_.notify_all();
    }
    work(0);
    open_ = false;
    for (int spins = 0; inside_ > 0;) relax(spins);
  }

 private:
  void start_worker(int index) {
    // Signals belong to Python's main thread.
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    std::thread([this, index] { serve(index); }).detach();
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  }

  void serve(int index) {
    [[maybe_unused]] const FlushDenormals flush;
    for (unsigned done = 0;;) {
      await([&] { return open_ && job_ != done; });
      ++inside_;
      if (open_) {
        done = job_;
        if (index < threads_) (*work_)(index);
      }
      --inside_;
    }
  }

  // Polls for long enough to span a Python loop's gap between steps, then sleeps.
  template <class Ready>
  void await(Ready ready) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(500);
    for (int spins = 0; std::chrono::steady_clock::now() < deadline; relax(spins)) {
      if (ready()) return;
    }
    std::unique_lock lock(sleep_);
    ++sleepers_;
    wake_.wait(lock, ready);
    --sleepers_;
  }

  std::mutex turn_, sleep_;
  std::condition_variable wake_;
  int workers_ = 0, threads_ = 0;
  const std::function<void(int)>* work_ = nullptr;
  std::atomic<unsigned> job_ = 0;
  std::atomic<bool> open_ = false;
  std::atomic<int> inside_ = 0, sleepers_ = 0;
};

// Never destroyed, since its threads run until the process ends. A forked child starts a new one.
Pool*& pool() {
  static Pool* current = [] {
    pthread_atfork(nullptr, nullptr, [] { pool() = new Pool; });
    return new Pool;
  }();
  return current;
}

// GNU's interface, which LLVM's and Intel's runtimes have too.
struct OpenMp {
  std::atomic<void (*)(void (*)(void*), void*, unsigned, unsigned)> parallel;
  std::atomic<int (*)()> thread_number;

  void run(int threads, const std::function<void(int)>& work) {
    auto member = [&] {
      [[maybe_unused]] const FlushDenormals flush;
      work(thread_number.load()());
    };
    parallel.load()([](void* call) { (*static_cast<decltype(member)*>(call))(); }, &member, threads,
                    0);
  }
} openmp;

thread_local int openmp_scopes = 0;

}  // namespace

bool borrow_openmp(const std::string& library) {
  // Its threads do not survive a fork, and it would wait for them.
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { openmp.parallel = nullptr; });
  void* const handle = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  void* const number = handle ? dlsym(handle, "omp_get_thread_num") : nullptr;
  if (!number) return false;
  openmp.thread_number = reinterpret_cast<int (*)()>(number);
  openmp.parallel =
      reinterpret_cast<decltype(openmp.parallel.load())>(dlsym(handle, "GOMP_parallel"));
  return openmp.parallel != nullptr;
}

OpenMpScope::OpenMpScope() { ++openmp_scopes; }
OpenMpScope::~OpenMpScope() { --openmp_scopes; }

void relax(int& spins) {
  if (++spins > 256) return std::this_thread::yield();
#ifdef __x86_64__
  _mm_pause();
#endif
}

void share_work(int threads, const std::function<void(int)>& work) {
  // First, since the threads that OpenMP starts would inherit the flushing.
  if (threads > 1 && openmp_scopes > 0 && openmp.parallel) return openmp.run(threads, work);
  [[maybe_unused]] const FlushDenormals flush;
  threads > 1 ? pool()->run(threads, work) : work(0);
}

}  // namespace caffe::cpu
