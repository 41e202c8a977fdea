// The parts of a CUDA device that torch asks for: a guard, streams, allocators, generators and hooks.
#include "device.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/GeneratorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>

namespace simulated {
using c10::Device, c10::DeviceIndex, c10::kCUDA, c10::Stream;

namespace {
constexpr int kMostDevices = 8;
thread_local DeviceIndex current = 0;
thread_local c10::StreamId current_streams[kMostDevices] = {};
std::atomic<int> driver_process = 0, contexts = 0, sync_mode = 0, streams_made = 0;

int device_count() {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (!visible) return 2;
  return *visible ? std::min<int>(kMostDevices, 1 + std::ranges::count(std::string_view(visible), ',')) : 0;
}

DeviceIndex index_of(Device device) { return device.has_index() ? device.index() : current; }

// Copies to the host that were started and not yet waited for, oldest first.
std::mutex copies_lock;
std::deque<std::function<void()>> copies;
int64_t copies_done = 0;

int64_t copies_started() {
  std::lock_guard lock(copies_lock);
  return copies_done + copies.size();
}

void finish_copies(int64_t count) {
  std::deque<std::function<void()>> finished;  // dropped after the lock: freeing a tensor may take the GIL
  std::lock_guard lock(copies_lock);
  for (; copies_done < count; ++copies_done, copies.pop_front()) {
    finished.emplace_back(std::move(copies.front()))();
  }
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count(); }
  Device getDevice() const override { return {kCUDA, current}; }
  void uncheckedSetDevice(Device device) const noexcept override { current = index_of(device); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < device_count(), "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device was = getDevice();
    setDevice(device);
    return was;
  }

  static Stream stream(Device device, c10::StreamId id) { return Stream(Stream::UNSAFE, {kCUDA, index_of(device)}, id); }
  Stream getStream(Device device) const override { return stream(device, current_streams[index_of(device)]); }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getNewStream(Device device, int) const override { return stream(device, ++streams_made); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }
  bool queryStream(const Stream&) const override { return finish_copies(copies_started()), true; }
  void synchronizeStream(const Stream&) const override { synchronize(); }
  void synchronizeDevice(DeviceIndex index) const override { use(index_of({kCUDA, index})), synchronize(); }

  struct Event {
    int64_t copies;
    std::chrono::steady_clock::time_point time;
  };
  void record(void** event, const Stream&, DeviceIndex, c10::EventFlag) const override {
    delete static_cast<Event*>(std::exchange(*event, new Event{copies_started(), std::chrono::steady_clock::now()}));
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  void block(void*, const Stream&) const override {}
  void synchronizeEvent(void* event) const override { finish_copies(event ? static_cast<Event*>(event)->copies : 0); }
  bool queryEvent(void* event) const override { return synchronizeEvent(event), true; }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    auto time = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(time).count();
  }
};

struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    use(current);
    c10::DataPtr memory = c10::GetCPUAllocator()->allocate(size);
    memory.unsafe_set_device({kCUDA, current});
    return memory;
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

// As torch's: it rounds up to a power of two, and keeps what is freed for the next request of that size.
struct PinnedAllocator final : c10::Allocator {
  std::mutex lock;
  std::map<const char*, size_t> pinned;
  std::multimap<size_t, void*> unused;

  static PinnedAllocator& only() {
    static auto* allocator = new PinnedAllocator;
    return *allocator;
  }
  static void release(void* block) {
    std::lock_guard held(only().lock);
    only().unused.emplace(only().pinned.at(static_cast<char*>(block)), block);
  }
  c10::DataPtr allocate(size_t size) override {
    start_driver();
    std::lock_guard held(lock);
    size = std::bit_ceil(size);
    auto reused = unused.extract(size);
    void* block = reused ? reused.mapped() : c10::GetCPUAllocator()->raw_allocate(size);
    pinned[static_cast<char*>(block)] = size;
    return {block, block, release, c10::kCPU};
  }
  bool holds(const void* address) {
    std::lock_guard held(lock);
    auto after = pinned.upper_bound(static_cast<const char*>(address));
    return after != pinned.begin() && address < std::prev(after)->first + std::prev(after)->second;
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

// Its state is CUDA's, a seed and an offset. Its numbers are not.
struct Generator final : c10::GeneratorImpl {
  uint64_t state[2] = {c10::default_rng_seed_val, 0};

  explicit Generator(DeviceIndex index) : GeneratorImpl({kCUDA, index}, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override { state[0] = seed, state[1] = 0; }
  uint64_t current_seed() const override { return state[0]; }
  void set_offset(uint64_t offset) override { state[1] = offset; }
  uint64_t get_offset() const override { return state[1]; }
  uint64_t seed() override { return set_current_seed(c10::detail::getNonDeterministicRandom(true)), state[0]; }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state, "RNG state is wrong size");
    memcpy(state, bytes.data(), sizeof state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof state}, c10::kByte);
    memcpy(bytes.data_ptr(), state, sizeof state);
    return bytes.getIntrusivePtr();
  }
  Generator* clone_impl() const override {
    auto* clone = new Generator(device().index());
    memcpy(clone->state, state, sizeof state);
    return clone;
  }
};

at::Generator default_generators[kMostDevices];
}  // namespace

void start_driver() {
  int none = 0;
  driver_process.compare_exchange_strong(none, getpid());
  TORCH_CHECK(driver_process == getpid(), "CUDA error: initialization error (in a forked process)");
}

void use(DeviceIndex index) {
  start_driver();
  TORCH_CHECK(index < device_count(), "CUDA error: invalid device ordinal");
  contexts |= 1 << index;
}

DeviceIndex current_device() { return current; }

void synchronize() {
  finish_copies(copies_started());
  TORCH_CHECK(sync_mode < 2, "called a synchronizing CUDA operation");
  if (sync_mode) TORCH_WARN("called a synchronizing CUDA operation");
}

void copy_when_awaited(std::function<void()> copy) {
  std::lock_guard lock(copies_lock);
  copies.push_back(std::move(copy));
}

bool is_pinned(const void* address) { return PinnedAllocator::only().holds(address); }

at::Generator next_draws(const std::optional<at::Generator>& given, DeviceIndex index) {
  const at::Generator& source = given && given->defined() ? *given : default_generators[index];
  TORCH_CHECK(source.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
  auto& state = source.get<Generator>()->state;
  state[1] += 4;
  return at::detail::createCPUGenerator((state[0] + state[1]) * 0x9E3779B97F4A7C15 >> 32);
}

extern "C" {
int visible_devices() { return device_count(); }
int devices_used() { return contexts; }
bool is_in_bad_fork() { return driver_process && driver_process != getpid(); }
void note_driver() { driver_process = driver_process ? driver_process.load() : getpid(); }
int get_sync_mode() { return sync_mode; }
void set_sync_mode(int mode) { sync_mode = mode; }

void set_default_generator(int index, c10::GeneratorImpl* generator) {
  default_generators[index] = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

int host_register(const char* address, size_t size) {
  constexpr int kAlreadyRegistered = 712;
  contexts |= 1 << current;
  if (is_pinned(address)) return kAlreadyRegistered;
  std::lock_guard held(PinnedAllocator::only().lock);
  PinnedAllocator::only().pinned[address] = (size + getpagesize() - 1) / getpagesize() * getpagesize();
  return 0;
}

int host_unregister(const char* address) {
  constexpr int kNotRegistered = 713;
  contexts |= 1 << current;
  std::lock_guard held(PinnedAllocator::only().lock);
  return PinnedAllocator::only().pinned.erase(address) ? 0 : kNotRegistered;
}

size_t pinned_bytes() {
  std::lock_guard held(PinnedAllocator::only().lock);
  size_t total = 0;
  for (auto [_, size] : PinnedAllocator::only().pinned) total += size;
  return total;
}

void resize_storage(c10::StorageImpl* storage, size_t size) {
  c10::DataPtr memory = c10::GetCPUAllocator()->allocate(size);
  memory.unsafe_set_device(storage->device());
  if (size_t kept = std::min(size, storage->nbytes())) memcpy(memory.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(memory));
  storage->set_nbytes(size);
}
}

C10_REGISTER_GUARD_IMPL(CUDA, Guard);
static c10::AllocatorRegisterer<kCUDA> allocator(new DeviceAllocator);
}  // namespace simulated

namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override { simulated::start_driver(); }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return hasCUDA(); }
  bool hasCUDA() const override { return deviceCount() > 0; }
  int getNumGPUs() const override { return deviceCount(); }
  DeviceIndex deviceCount() const override { return simulated::device_count(); }
  DeviceIndex current_device() const override { return simulated::current; }
  DeviceIndex getCurrentDevice() const override { return simulated::current; }
  bool hasPrimaryContext(DeviceIndex index) const override { return simulated::contexts >> index & 1; }
  bool isPinnedPtr(const void* address) const override { return simulated::is_pinned(address); }
  Allocator* getPinnedMemoryAllocator() const override { return &simulated::PinnedAllocator::only(); }
  Allocator* getCUDADeviceAllocator() const override { return c10::GetAllocator(kCUDA); }
  Generator getNewGenerator(DeviceIndex index) const override { return make_generator<simulated::Generator>(index); }
  const Generator& getDefaultGenerator(DeviceIndex index) const override {
    return simulated::default_generators[simulated::index_of({kCUDA, index})];
  }
  void deviceSynchronize(DeviceIndex) const override { simulated::synchronize(); }
  std::string showConfig() const override { return "  - CUDA is simulated\n"; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at
