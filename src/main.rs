// Streaming makes many small allocations.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::io::Result<std::process::ExitCode> {
    // A token passes through three tasks, and waking another core for each costs more than the
    // work. Commits, compression and reads of the store have threads of their own.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        // Taking a few sockets at a time, and finishing with them, keeps their state in the cache.
        .max_io_events_per_tick(32)
        .event_interval(512)
        // Enough for every transfer and as many reads. Each thread keeps memory of its own.
        .max_blocking_threads(2 * dsh::limits::TRANSFERS)
        .build()?;
    Ok(dsh::cli::main(runtime))
}
