#pragma once

#include <functional>
#include <string>

namespace caffe::cpu {

// Calls work(0) here and work(1 .. threads - 1) on pool threads, and waits for those that began.
// Only work(0) is sure to be called, so it must take over whatever the others have not claimed:
// the pool may be serving another caller, or its threads may be short of a core.
//
// The pool is our own because OpenMP hangs after fork and clashes with PyTorch's copy.
void share_work(int threads, const std::function<void(int)>& work);

// Finds the OpenMP runtime that a loaded library uses, and returns whether there is one.
bool borrow_openmp(const std::string& library);

// While it lives, this thread shares its work among that runtime's threads. Between another
// library's operations they are spinning anyway, and ours would have to fight them for the cores.
class OpenMpScope {
 public:
  OpenMpScope();
  ~OpenMpScope();
  OpenMpScope(const OpenMpScope&) = delete;
};

// Waits briefly in a loop that polls memory.
void relax(int& spins);

}  // namespace caffe::cpu
