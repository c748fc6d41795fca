fn main() -> std::process::ExitCode {
    namegate::cli::main()
}
