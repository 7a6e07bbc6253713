// This host uses an HDF5 of its own, and reads the same files through tests/support/io_bridge.cc.
// Its arguments name the steps to take.

#include <hdf5.h>
#include <link.h>

#include <cstdio>
#include <cstring>

extern "C" void bridge_load(const char* path, const char* member);
extern "C" void bridge_inspect(const char* path);
extern "C" void bridge_sample(const char* path, int index);
extern "C" void bridge_convert(const char* path, const char* target, void (*after_block)());

namespace {

constexpr double kHostValues[] = {1, 2, 3, 4, 5, 6, 7, 8};

int handled_errors = 0;
hid_t own_dataset = -1;

void put_attribute(hid_t object, const char* name, hid_t type, const void* value) {
  const hid_t attribute =
      H5Acreate2(object, name, type, H5Screate(H5S_SCALAR), H5P_DEFAULT, H5P_DEFAULT);
  H5Awrite(attribute, type, value);
  H5Aclose(attribute);
}

hid_t put_dataset(hid_t group, const char* name, hid_t type, hsize_t columns, hid_t properties) {
  const hsize_t shape[] = {4, columns};
  const hid_t dataset = H5Dcreate2(group, name, type, H5Screate_simple(2, shape, nullptr),
                                   H5P_DEFAULT, properties, H5P_DEFAULT);
  H5Dwrite(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, kHostValues);
  return dataset;
}

// Writes "x" compressed and scaled, and "g/y" plain. In the latest format of HDF5 2, it adds "z"
// with that release's own type for complex numbers.
void write_file(const char* path, bool is_latest) {
  const hid_t access = H5Pcreate(H5P_FILE_ACCESS);
  H5Pset_fclose_degree(access, H5F_CLOSE_STRONG);
  H5Pset_libver_bounds(access, is_latest ? H5F_LIBVER_LATEST : H5F_LIBVER_EARLIEST,
                       H5F_LIBVER_LATEST);
  const hid_t file = H5Fcreate(path, H5F_ACC_TRUNC, H5P_DEFAULT, access);
  const hid_t compressed = H5Pcreate(H5P_DATASET_CREATE);
  const hsize_t chunks[] = {2, 2};
  H5Pset_chunk(compressed, 2, chunks);
  H5Pset_shuffle(compressed);
  H5Pset_deflate(compressed, 1);
  const hid_t x = put_dataset(file, "x", H5T_NATIVE_DOUBLE, 2, compressed);
  const double scale = 10;
  put_attribute(x, "scale_factor", H5T_NATIVE_DOUBLE, &scale);
  const hid_t text = H5Tcopy(H5T_C_S1);
  H5Tset_size(text, H5T_VARIABLE);
  const char* const units = "m";
  put_attribute(x, "units", text, static_cast<const void*>(&units));
  const hid_t group = H5Gcreate2(file, "g", H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT);
  put_dataset(group, "y", H5T_NATIVE_DOUBLE, 2, H5P_DEFAULT);
#if H5_VERS_MAJOR >= 2
  if (is_latest) put_dataset(file, "z", H5T_COMPLEX_IEEE_F64LE, 1, H5P_DEFAULT);
#endif
  H5Fclose(file);
}

// Opens many groups, so that one has any identifier that shardtensor had before an H5close.
void open_own() {
  const hid_t file = H5Fopen("own.h5", H5F_ACC_RDONLY, H5P_DEFAULT);
  for (int count = 0; count < 20; ++count) H5Gopen2(file, "g", H5P_DEFAULT);
  own_dataset = H5Dopen2(file, "x", H5P_DEFAULT);
  std::printf("%d open\n", static_cast<int>(H5Fget_obj_count(file, H5F_OBJ_ALL)));
}

void read_own() {
  double values[8] = {};
  H5Dread(own_dataset, H5T_NATIVE_DOUBLE, H5S_ALL, H5S_ALL, H5P_DEFAULT, values);
  std::printf("%d open, last %g\n",
              static_cast<int>(H5Fget_obj_count(H5Iget_file_id(own_dataset), H5F_OBJ_ALL)),
              values[7]);
}

void print_netcdf_libraries() {
  std::printf("netcdf:");
  const auto print = [](dl_phdr_info* library, size_t /*size*/, void* /*data*/) {
    if (std::strstr(library->dlpi_name, "libnetcdf") != nullptr)
      std::printf(" %s", library->dlpi_name);
    return 0;
  };
  dl_iterate_phdr(print, nullptr);
  std::printf("\n");
}

herr_t count_old_error(void* count) { return ++*static_cast<int*>(count); }
herr_t count_error(hid_t /*stack*/, void* count) { return count_old_error(count); }

void take_step(const char* step) {
  const auto is = [&](const char* name) { return std::strcmp(step, name) == 0; };
  if (is("write")) {
    write_file("a.h5", /*is_latest=*/false);
    write_file("own.h5", /*is_latest=*/false);
  }
  if (is("write_latest")) write_file("a.h5", /*is_latest=*/true);
  if (is("x") || is("g/y") || is("z")) bridge_load("a.h5", step);
  if (is("damaged")) bridge_load("damaged.h5", "x");
  if (is("classic")) bridge_load("classic.nc", "v");
  if (is("netcdfs")) print_netcdf_libraries();
  if (is("inspect")) bridge_inspect("a.h5");
  if (is("sample")) bridge_sample("a.h5", 1);
  if (is("convert_and_close")) bridge_convert("a.h5", "a.zarr", [] { H5close(); });
  if (is("open_own")) open_own();
  if (is("read_own")) read_own();
  if (is("close")) H5close();
  if (is("handler")) H5Eset_auto2(H5E_DEFAULT, count_error, &handled_errors);
  if (is("old_handler")) H5Eset_auto1(count_old_error, &handled_errors);
  if (is("err")) {
    H5Sclose(-1);
    std::printf("%d handled\n", handled_errors);
  }
  std::fflush(stdout);
}

}  // namespace

int main(int argc, char** argv) {
  for (int index = 1; index < argc; ++index) take_step(argv[index]);
}
