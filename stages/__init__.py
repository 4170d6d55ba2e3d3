"""One module for each DVC stage. Each reads inputs, calls the library and writes outputs."""
