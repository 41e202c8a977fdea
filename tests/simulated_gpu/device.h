// What the kernels need from the device.
#pragma once

#include <ATen/core/Generator.h>

#include <functional>

namespace simulated {
// Both raise in a process that was forked after the driver had started.
void start_driver();
void use(c10::DeviceIndex index);

c10::DeviceIndex current_device();
bool is_pinned(const void* address);

// The host waits for the device. torch.cuda.set_sync_debug_mode makes that a warning or an error.
void synchronize();

// Puts a copy to the host off until the host waits for it, so that reading too early gives stale bytes.
void copy_when_awaited(std::function<void()> copy);

// A CPU generator for one operation, which moves the device's generator on.
at::Generator next_draws(const std::optional<at::Generator>& given, c10::DeviceIndex index);
}  // namespace simulated
