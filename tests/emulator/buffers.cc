#include "buffers.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <deque>
#include <map>
#include <memory>

#include "base/integer.h"

namespace emulator {
namespace {

using jax_ops::Buffer;

class Blank {
 public:
  explicit Blank(int64_t bytes)
      : pages_(jax_ops::round_up(bytes, getpagesize())),
        region_(static_cast<char*>(mmap(nullptr, pages_ + 2 * kGuardBytes, PROT_NONE,
                                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))) {
    if (region_ == MAP_FAILED || mprotect(region_ + kGuardBytes, pages_, PROT_READ | PROT_WRITE))
      throw std::runtime_error("no address space for a blank buffer");
    madvise(region_ + kGuardBytes, pages_, MADV_NOHUGEPAGE);
    data = region_ + kGuardBytes + pages_ - jax_ops::round_up(bytes, jax_ops::kVectorBytes);
  }

  Blank(const Blank&) = delete;
  ~Blank() { munmap(region_, pages_ + 2 * kGuardBytes); }

  char* data;

 private:
  // As far as a 32-bit count of vectors can stray.
  static constexpr int64_t kGuardBytes = int64_t{jax_ops::kVectorBytes} << 32;

  int64_t pages_;  // in bytes
  char* region_;
};

}  // namespace

void run_on_copies(jax_ops::Handler* handler, jax_ops::Call& call) {
  // A result that is an operand's buffer shares its copy too.
  std::map<std::pair<void*, int64_t>, std::unique_ptr<char[]>> copies;
  const std::vector<Buffer> results = call.results;
  for (auto* buffers : {&call.operands, &call.results}) {
    for (Buffer& buffer : *buffers) {
      if (!buffer) continue;
      auto& copy = copies[{buffer.data, buffer.bytes()}];
      if (!copy) {
        copy.reset(new char[buffer.bytes()]);
        std::memset(copy.get(), 0xff, buffer.bytes());
        if (buffers == &call.operands && buffer.bytes())
          std::memcpy(copy.get(), buffer.data, buffer.bytes());
      }
      buffer.data = copy.get();
    }
  }
  handler(call);
  for (size_t i = 0; i < results.size(); ++i) {
    if (results[i].bytes()) std::memcpy(results[i].data, call.results[i].data, results[i].bytes());
  }
}

void run_on_blank_buffers(jax_ops::Handler* handler, jax_ops::Call& call) {
  std::deque<Blank> blanks;
  for (auto* buffers : {&call.operands, &call.results}) {
    for (Buffer& buffer : *buffers) {
      if (!buffer) continue;
      buffer.shape = buffer.shape.subspan(1);
      buffer.data = blanks.emplace_back(buffer.bytes()).data;
    }
  }
  handler(call);
}

}  // namespace emulator
