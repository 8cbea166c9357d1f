//! Providers behind TLS and HTTP/2, as every hosted one is.
