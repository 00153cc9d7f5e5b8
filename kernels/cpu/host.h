// What the operating system gives this process: cores and threads.
#pragma once

#include <functional>
#include <string>

namespace normopt {

// The cores in this thread's affinity mask.
int affinity_cores();

// How many cores the strictest cgroup quota (v1 or v2) can keep busy, or INT_MAX. `root` holds proc/ and sys/.
int quota_cores(const std::string& root = "");

// Runs `body` on a detached thread that takes no signal meant for the process. False if the system has no thread left.
bool start_thread(const char* name, std::function<void()> body);

}  // namespace normopt
