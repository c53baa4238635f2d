name: native
