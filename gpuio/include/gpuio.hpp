// gpuio.h for C++11 and later: each handle has one owner, and a failure is an exception.
//
// A destructor never throws, and never returns while a buffer is in use. It cancels what was not
// waited for, and discards a file that was being created and was not closed. If a request stalls
// in its destructor, that calls std::terminate. A request must not outlive its context.
#ifndef GPUIO_HPP
#define GPUIO_HPP

#include <cstring>
#include <exception>
#include <memory>
#include <stdexcept>
#include <string>
#include <system_error>

#include "gpuio.h"

namespace gpuio {

template <class T> class array; // <gpuio/device.cuh> defines this.

// code() is an errno.
class error : public std::system_error {
  public:
    explicit error(int64_t result)
        : std::system_error(static_cast<int>(-result), std::generic_category()),
          message_(gpuio_last_error()) {}
    const char *what() const noexcept override { return message_.what(); }
    // If this is true, the buffer must be neither used nor freed.
    bool stalled() const noexcept { return code().value() == -GPUIO_STALLED; }

  private:
    std::runtime_error message_; // Unlike a std::string, this is copied without throwing.
};

namespace detail {

inline uint64_t checked(int64_t result) {
    if (result < 0) throw error(result);
    return static_cast<uint64_t>(result);
}

template <class T, int (*end)(T *)> struct deleter {
    void operator()(T *handle) const { end(handle); }
};

template <class T, int (*end)(T *)> using owner = std::unique_ptr<T, deleter<T, end>>;

inline int abandon(gpuio_request_t request) {
    gpuio_cancel(request);
    // The caller would go on to free a buffer that may still be touched.
    if (gpuio_wait(request) == GPUIO_STALLED) std::terminate();
    return 0;
}

} // namespace detail

struct config : gpuio_config_t {
    config() : gpuio_config_t() { size = sizeof(gpuio_config_t); }
};

struct options : gpuio_options_t {
    explicit options(int initial_priority = GPUIO_NORMAL) : gpuio_options_t() {
        size = sizeof(gpuio_options_t);
        priority = initial_priority;
    }
    options &within(double seconds) {
        deadline = gpuio_time() + seconds;
        return *this;
    }
};

#if __cplusplus >= 201703L
class [[nodiscard]] request;
#endif

class request {
  public:
    explicit request(gpuio_request_t handle = nullptr) : handle_(handle) {}
    gpuio_request_t get() const { return handle_.get(); }

    // Waits, and returns the count of bytes. It may be called only once.
    size_t wait() { return detail::checked(gpuio_wait(handle_.release())); }
    // Waits, and returns the way that the bytes took. Call it before wait().
    gpuio_route_t route() const {
        gpuio_route_t found = gpuio_route_t();
        found.size = sizeof found;
        detail::checked(gpuio_route(get(), &found));
        return found;
    }
    bool cancel() { return gpuio_cancel(get()) == 0; }

  private:
    detail::owner<gpuio_request, detail::abandon> handle_;
};

class file {
  public:
    file(gpuio_context_t context, gpuio_handle_t handle) : handle_(handle, discarder{context}) {}
    gpuio_handle_t get() const { return handle_.get(); }

    uint64_t size() const { return detail::checked(gpuio_size(context(), get())); }
    void read(uint64_t offset, void *dst, size_t size) const {
        detail::checked(gpuio_read(context(), get(), offset, dst, size));
    }
    void write(uint64_t offset, const void *src, size_t size) const {
        detail::checked(gpuio_write(context(), get(), offset, src, size));
    }
    request read_async(uint64_t offset, void *dst, size_t size, options opts = options()) const {
        gpuio_request_t created;
        detail::checked(gpuio_read_async(context(), get(), offset, dst, size, &opts, &created));
        return request(created);
    }
    request write_async(uint64_t offset, const void *src, size_t size,
                        options opts = options()) const {
        gpuio_request_t created;
        detail::checked(gpuio_write_async(context(), get(), offset, src, size, &opts, &created));
        return request(created);
    }
    void close() { detail::checked(gpuio_close(context(), handle_.release())); }

  private:
    struct discarder {
        gpuio_context_t context;
        void operator()(gpuio_handle_t handle) const { gpuio_discard(context, handle); }
    };
    gpuio_context_t context() const { return handle_.get_deleter().context; }
    std::unique_ptr<gpuio_handle, discarder> handle_;
};

// While a view exists, kernels can index its proxy. Call end() to learn of a failure.
template <class T> class view {
  public:
    explicit view(gpuio_proxy_t proxy) {
        detail::checked(gpuio_proxy_begin_view(proxy, &bytes_));
        proxy_.reset(proxy);
    }
    // Returns the argument to pass to a kernel.
    template <class Array = gpuio::array<T>> Array array() const {
        static_assert(sizeof(Array) == sizeof(gpuio_view_t), "device.cuh is of another version");
        Array argument;
        std::memcpy(static_cast<void *>(&argument), &bytes_, sizeof bytes_);
        return argument;
    }
    void end() { detail::checked(gpuio_proxy_end_view(proxy_.release())); }

  private:
    gpuio_view_t bytes_;
    detail::owner<gpuio_proxy, gpuio_proxy_end_view> proxy_;
};

template <class T> class proxy {
  public:
    explicit proxy(gpuio_proxy_t handle) : handle_(handle) {}
    gpuio_proxy_t get() const { return handle_.get(); }

    void prefetch(uint64_t start, uint64_t count) const {
        detail::checked(gpuio_proxy_prefetch(get(), start, count));
    }
    void sync() const { detail::checked(gpuio_proxy_sync(get())); }
    void read(uint64_t start, uint64_t count, T *dst) const {
        detail::checked(gpuio_proxy_read(get(), start, count, dst));
    }
    void write(uint64_t start, uint64_t count, const T *src) const {
        detail::checked(gpuio_proxy_write(get(), start, count, src));
    }
    void gather(const int64_t *indices, uint64_t count, T *dst) const {
        detail::checked(gpuio_proxy_gather(get(), indices, count, dst));
    }
    gpuio::view<T> view() const { return gpuio::view<T>(get()); }
    void close() { detail::checked(gpuio_proxy_destroy(handle_.release())); }

  private:
    detail::owner<gpuio_proxy, gpuio_proxy_destroy> handle_;
};

class context {
  public:
    explicit context(const config &settings = config()) {
        gpuio_context_t created;
        detail::checked(gpuio_init(&created, &settings));
        handle_.reset(created);
    }
    gpuio_context_t get() const { return handle_.get(); }

    file open(const std::string &uri) const {
        gpuio_handle_t created;
        detail::checked(gpuio_open(get(), c_string(uri), &created));
        return file(get(), created);
    }
    file create(const std::string &uri, uint64_t size = 0, unsigned flags = 0) const {
        gpuio_handle_t created;
        detail::checked(gpuio_create(get(), c_string(uri), size, flags, &created));
        return file(get(), created);
    }
    template <class T>
    gpuio::proxy<T> proxy(const std::string &uri, uint64_t count, uint64_t offset = 0,
                          unsigned flags = 0) const {
        gpuio_proxy_t created;
        detail::checked(
            gpuio_proxy_create_at(get(), c_string(uri), sizeof(T), count, offset, flags, &created));
        return gpuio::proxy<T>(created);
    }
    void close() { detail::checked(gpuio_finalize(handle_.release())); }

  private:
    static const char *c_string(const std::string &uri) {
        if (uri.find('\0') != std::string::npos)
            throw std::invalid_argument("a path cannot hold a null byte");
        return uri.c_str();
    }
    detail::owner<gpuio_context, gpuio_finalize> handle_;
};

} // namespace gpuio

#endif
