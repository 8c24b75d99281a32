"""FX graphs for other people's compilers, partitioners and exports. Our own path never comes here."""
