fn main() {
    println!("cargo::rerun-if-changed=migrations");
    // No symbol of libtorch's CUDA library is named here, so the linker would drop it, and CUDA would be silently absent.
    if std::env::var_os("CARGO_FEATURE_TORCH").is_some() {
        println!("cargo::rustc-link-arg=-Wl,--no-as-needed");
        println!("cargo::rustc-link-arg=-ltorch");
    }
}
