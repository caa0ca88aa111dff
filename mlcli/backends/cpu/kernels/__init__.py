"""Single-threaded kernels over raw pointers, with strides in elements. They do not allocate or check bounds."""
