// Streaming makes many small allocations.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::io::Result<std::process::ExitCode> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        // Tokens have a thread of their own. With these, one large prompt holds up no other call.
        .worker_threads(2)
        // Enough for every transfer and as many reads. Each thread keeps memory of its own.
        .max_blocking_threads(2 * dsh::limits::TRANSFERS)
        .thread_keep_alive(dsh::memory::IDLE_THREAD_STAYS)
        .on_thread_park(dsh::memory::release_now_and_then)
        .build()?;
    Ok(dsh::cli::main(runtime))
}
