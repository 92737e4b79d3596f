"""The way into the C++ libraries, and the values that pass to and from them."""
