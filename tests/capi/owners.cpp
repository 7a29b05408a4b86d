// Usage: owners FILE. This checks the destructors and the exceptions of gpuio.hpp.
#include <cassert>
#include <gpuio.hpp>
#include <iostream>
#include <type_traits>
#include <vector>

template <class T> constexpr bool only_moves() {
    return !std::is_copy_constructible<T>::value && std::is_nothrow_move_constructible<T>::value;
}
static_assert(only_moves<gpuio::context>() && only_moves<gpuio::file>() && only_moves<gpuio::request>() &&
                  only_moves<gpuio::proxy<int>>() && only_moves<gpuio::view<int>>(), "");

template <class Call> int code_of(Call call) try {
    call();
    return 0;
} catch (const gpuio::error &error) {
    return error.code().value();
}

int main(int, char **arguments) {
    const std::string path = arguments[1];
    std::vector<char> bytes(9 << 20);
    gpuio::config config;
    config.device = "cpu";
    gpuio::context context(config);
    try {
        gpuio::file replacement = context.create(path);
        replacement.write(0, "new", 3);
        context.open(path + ".missing");
    } catch (const std::system_error &error) {
        assert(error.code() == std::errc::no_such_file_or_directory);
        std::cout << error.what() << '\n';
    }

    gpuio::file first = context.open(path), file = std::move(first);
    assert(file.size() > bytes.size() && code_of([&] { first.size(); }) == EBADF);

    int calls = 0;
    gpuio::options counted;
    counted.callback = [](gpuio_request_t, int64_t, void *count) { ++*static_cast<int *>(count); };
    counted.user_data = &calls;
    {
        gpuio::request dropped = file.read_async(0, bytes.data(), bytes.size(), counted);
        dropped = file.read_async(0, bytes.data(), 1, counted);
        assert(calls >= 1);
    }
    assert(calls == 2);
    gpuio::request routed = file.read_async(0, bytes.data(), 1);
    assert(routed.route().transport == std::string("file") && routed.wait() == 1);
    gpuio::request late = file.read_async(0, bytes.data(), bytes.size(), gpuio::options().within(-1));
    assert(code_of([&] { late.wait(); }) == ETIMEDOUT && code_of([&] { late.wait(); }) == EBADF);

    gpuio::proxy<int> proxy = context.proxy<int>(path, 10, 4, GPUIO_WRITABLE);
    int value = 0x64636261;
    proxy.write(1, 1, &value);
    proxy.sync();
    assert(code_of([&] { proxy.read(10, 1, &value); }) == ERANGE);
    assert(code_of([&] { proxy.view(); }) != 0);
    // The context may be closed before the file and the proxy that were made from it.
    context.close();
}
