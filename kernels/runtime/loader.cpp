// A weight goes from the file to its pack a slice at a time, and is checksummed while that slice is in the cache.
#include "loader.h"

#include <unistd.h>

#include <algorithm>

#include "cpu/parallel.h"

namespace normopt::runtime {
namespace {

// Reads the parts of one tensor, on any threads.
class Reader {
public:
    Reader(const Kernels& kernels, const Source& source, const Stored& stored)
        : kernels_(kernels), source_(source), stored_(stored) {}

    void read(Index offset, Index bytes, void* to) {
        constexpr Index kPiece = 256 << 10;
        for (Index done = 0; done < bytes; done += kPiece) {
            char* const piece = static_cast<char*>(to) + done;
            const Index count = std::min(kPiece, bytes - done);
            source_.read(stored_.offset + offset + done, count, piece);
            sum_ += kernels_.checksum(piece, count, offset + done);
        }
    }

    void verify() const {
        if (sum_ != stored_.checksum) throw Malformed("its checksum is wrong");
    }

private:
    const Kernels& kernels_;
    const Source& source_;
    const Stored stored_;
    std::atomic<std::uint64_t> sum_{0};
};

// One thread's room for a slice.
class Scratch {
public:
    void* take(Index bytes) {
        constexpr Index kUsual = 2 << 20;  // one huge page
        if (!pages_ || pages_->bytes() < bytes) {
            pages_.reset();
            pages_ = std::make_unique<Pages>(kSanitized ? bytes : std::max(bytes, kUsual));
        }
        return pages_->data();
    }

private:
    std::unique_ptr<Pages> pages_;
};

// A tensor, and the filter or else the constant that it is for.
struct Job {
    std::string name;
    Stored stored;
    Filter* filter;
    Memory* memory;
};

void perform(const Job& job, const Kernels& kernels, const Source& source, Scratch& scratch, int threads) {
    Reader reader(kernels, source, job.stored);
    const Index bytes = job.stored.bytes;
    if (job.memory) {
        const auto data = allocate_weights(bytes);
        reader.read(0, bytes, data.get());
        job.memory->data = data;
    } else if (const Index slice = job.filter->slice_bytes(); slice < bytes) {
        job.filter->allocate();
        parallel_for(ceil_div(bytes, slice), bytes, threads, [&](Index begin, Index end) {
            Scratch own;
            void* const room = (threads > 1 ? own : scratch).take(slice);
            for (Index i = begin; i < end; ++i) {
                reader.read(i * slice, std::min(slice, bytes - i * slice), room);
                job.filter->pack_slice(i, static_cast<const float*>(room));
            }
        });
    } else {
        void* const room = scratch.take(bytes);
        reader.read(0, bytes, room);
        job.filter->pack(room, bytes, threads);
    }
    reader.verify();
}

// Each thread takes whole jobs, so that no two wait for the same fresh page; but all share one that would outlast the
// rest.
void perform_all(std::vector<Job> jobs, const Kernels& kernels, const Source& source, int threads) {
    std::sort(jobs.begin(), jobs.end(), [](const Job& a, const Job& b) { return a.stored.bytes > b.stored.bytes; });
    const Index memory = Index(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
    Index total = 0;
    for (const Job& job : jobs) {
        if ((total += job.stored.bytes) > memory) throw std::bad_alloc();  // many filters may name one weight
    }
    std::atomic<std::size_t> next{0};
    const auto work = [&](std::size_t end, int inside) {
        Scratch scratch;
        for (std::size_t i; (i = next++) < end;) {
            within("the weight " + in_quotes(jobs[i].name),
                   [&] { perform(jobs[i], kernels, source, scratch, inside); });
        }
    };
    const auto is_shared = [&](const Job& job) { return job.stored.bytes > total / threads; };
    const std::size_t shared = std::count_if(jobs.begin(), jobs.end(), is_shared);
    work(shared, threads);
    next = shared;
    parallel_for(threads, total, threads, [&](Index, Index) { work(jobs.size(), 1); });
}

}  // namespace

std::shared_ptr<Program> load(const Kernels& kernels, const Value& table, const StoredTensors& tensors,
                              const Source& source, int threads) {
    std::vector<Job> jobs;
    Filters filters;
    within("filters", [&] {
        for (const auto& [name, description] : table["filters"].map()) {
            const auto filter = std::make_shared<Filter>(kernels, description);
            const auto weight = tensors.find(description["weight"].text());
            if (weight == tensors.end() || weight->second.bytes != filter->weight_bytes()) {
                throw Malformed(in_quotes(name) + " has no weight of its size");
            }
            if (!filters.emplace(name, filter).second) throw Malformed(in_quotes(name) + " is defined twice");
            jobs.push_back({weight->first, weight->second, filter.get(), nullptr});
        }
    });
    Constants constants;
    for (const auto& [name, stored] : tensors) constants[name] = {nullptr, stored.bytes};

    // First, so that a malformed table costs no reading.
    const auto program = std::make_shared<Program>(kernels, table, constants, std::move(filters));
    for (const Step& step : program->steps) {
        if (step.on_host) throw Malformed(step.label + ": a file cannot call back into Python");
    }
    for (const auto& [name, stored] : tensors) {
        Memory& memory = program->memories[program->find_memory(name)];
        if (memory.first >= 0) jobs.push_back({name, stored, nullptr, &memory});
    }
    run_with_team(threads, [&] { perform_all(std::move(jobs), kernels, source, threads); });
    return program;
}

}  // namespace normopt::runtime
