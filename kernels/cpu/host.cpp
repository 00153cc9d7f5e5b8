#include "host.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>

#include <algorithm>
#include <climits>
#include <cstdio>
#include <memory>
#include <thread>

namespace normopt {
namespace {

// Empty if it cannot be read.
std::string read_file(const std::string& path) {
    std::string text;
    const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "re"), std::fclose);
    for (int c; file && (c = std::getc(file.get())) != EOF;) text += char(c);
    return text;
}

// No limit is spelt "max" in version 2, and -1 in version 1.
int quota_of(const std::string& folder, bool version2) {
    const std::string text =
        version2 ? read_file(folder + "/cpu.max")
                 : read_file(folder + "/cpu.cfs_quota_us") + " " + read_file(folder + "/cpu.cfs_period_us");
    long long quota, period;
    if (std::sscanf(text.c_str(), "%lld %lld", &quota, &period) != 2 || quota <= 0 || period <= 0) return INT_MAX;
    return std::min<long long>((quota - 1) / period + 1, INT_MAX);
}

}  // namespace

int affinity_cores() {
#ifdef __linux__
    cpu_set_t masks[8];  // one holds 1024 cores, and the call fails on a machine with more
    if (sched_getaffinity(0, sizeof masks, masks) == 0) return CPU_COUNT_S(sizeof masks, masks);
#endif
    return std::max(1u, std::thread::hardware_concurrency());
}

int quota_cores(const std::string& root) {
    constexpr auto kNone = std::string::npos;
    std::string lines = read_file(root + "/proc/self/cgroup");
    if (lines.empty()) lines = "0::/";
    int cores = INT_MAX;
    for (std::size_t begin = 0, end; begin < lines.size(); begin = end + 1) {
        end = std::min(lines.find('\n', begin), lines.size());
        const std::string line = lines.substr(begin, end - begin);  // number:controllers:path
        const std::size_t first = line.find(':'), second = line.find(':', first + 1);
        if (second == kNone) continue;
        const std::string controllers = "," + line.substr(first + 1, second - first - 1) + ",";
        const bool version2 = controllers == ",,";
        if (!version2 && controllers.find(",cpu,") == kNone) continue;
        // The groups above bind too. And a container may be told the host's path, yet find its group at the top.
        const std::string top = root + (version2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu");
        for (std::string group = line.substr(second + 1);; group.resize(group.rfind('/'))) {
            cores = std::min(cores, quota_of(top + group, version2));
            if (group.find('/') == kNone) break;
        }
    }
    return cores;
}

bool start_thread([[maybe_unused]] const char* name, std::function<void()> body) {
    // A new thread inherits this mask. Its own faults stay open, so that a crash handler can report them.
    sigset_t blocked, before;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    bool started = true;
    try {
        std::thread([=, body = std::move(body)] {
#ifdef __linux__
            pthread_setname_np(pthread_self(), name);
#endif
            body();
        }).detach();
    } catch (const std::exception&) {
        started = false;
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    return started;
}

}  // namespace normopt
