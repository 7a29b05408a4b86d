// Stores a table, and looks rows up in it urgently while all of it is read in the background.
//
//     cmake -B build -Dgpuio_DIR="$(gpuio config --cmake-dir)" && cmake --build build
//     build/table NEW_FILE_OR_URI
#include <gpuio.hpp>
#include <iostream>
#include <vector>

struct Row {
    int64_t id;
    float features[30];
};

int main(int count, char **arguments) try {
    if (count != 2) throw std::invalid_argument("give the name of a file to make");
    const std::string uri = arguments[1];
    std::vector<Row> rows(100000), copy(rows.size());
    const size_t bytes = rows.size() * sizeof(Row);
    for (size_t i = 0; i < rows.size(); i++) rows[i].id = 7 * static_cast<int64_t>(i);

    gpuio::config config;
    config.device = "cpu"; // Proxies prefetch to this device.
    gpuio::context context(config);
    gpuio::file created = context.create(uri, bytes);
    created.write(0, rows.data(), bytes);
    created.close(); // The file takes its name only now.

    gpuio::file file = context.open(uri);
    gpuio::request all = file.read_async(0, copy.data(), bytes, gpuio::options(GPUIO_BACKGROUND));
    Row last;
    file.read_async(bytes - sizeof last, &last, sizeof last, gpuio::options(GPUIO_URGENT).within(30)).wait();
    std::cout << "The last row is " << last.id << "; " << all.wait() << " bytes came behind it.\n";

    gpuio::proxy<Row> table = context.proxy<Row>(uri, rows.size());
    table.prefetch(0, 1000);
    const int64_t wanted[] = {3, 99998, 500};
    Row found[3];
    table.gather(wanted, 3, found);
    std::cout << "Found " << found[0].id << ", " << found[1].id << " and " << found[2].id << ".\n";
} catch (const std::exception &error) {
    std::cerr << "table: " << error.what() << '\n';
    return 1;
}
