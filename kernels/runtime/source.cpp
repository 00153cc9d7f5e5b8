#include "source.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "errors.h"

namespace normopt::runtime {

Source::Source(const std::string& path) : name_(path) {
    const auto failure = [&] { return std::system_error(errno, std::generic_category(), name_); };
    struct stat status;
    if (stat(name_.c_str(), &status)) throw failure();
    if (S_ISDIR(status.st_mode)) {
        name_ += path.back() == '/' ? "model.normopt" : "/model.normopt";
        if (stat(name_.c_str(), &status)) {
            if (errno != ENOENT) throw failure();
            throw BadFile(path + " is a folder with no model.normopt. " + kWriteOne);
        }
    }
    if (!S_ISREG(status.st_mode)) throw BadFile(name_ + " is not a regular file");  // opening a pipe would wait
    if ((descriptor_ = open(name_.c_str(), O_RDONLY | O_CLOEXEC)) < 0) throw failure();
    size_ = lseek(descriptor_, 0, SEEK_END);  // the name may be another file's by now
}

Source::~Source() {
    if (descriptor_ >= 0) close(descriptor_);
}

void Source::read(Index offset, Index bytes, void* to) const {
    constexpr const char* kEnds = "the file ends within it";
    if (bytes > size_ - offset) throw Malformed(kEnds);
    char* rest = static_cast<char*>(to);
    if (descriptor_ < 0) return void(std::copy_n(static_cast<const char*>(data_) + offset, bytes, rest));
    while (bytes) {
        const Index got = pread(descriptor_, rest, bytes, offset);
        if (got < 0 && errno == EINTR) continue;
        if (got <= 0) throw Malformed(got ? std::generic_category().message(errno) : kEnds);
        rest += got, offset += got, bytes -= got;
    }
}

}  // namespace normopt::runtime
