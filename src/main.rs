/// It reuses the megabyte buffers that chunks pass through, which the system's allocator would map afresh each time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    statehouse::main()
}
