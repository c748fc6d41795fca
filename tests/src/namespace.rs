//! A private network and private mounts, in which the test is root.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Process, eventually, run};

pub struct Namespace {
    holder: Process,
    directory: PathBuf,
}

impl Namespace {
    /// `setup` is a shell script. It and all later ones start in `directory`.
    pub fn new(directory: &Path, setup: &str) -> Self {
        let mut unshare = Command::new("unshare");
        Self::held_by(
            unshare.args(["--map-root-user", "--net", "--mount", "sleep", "600"]),
            directory,
            setup,
        )
    }

    /// Another network, which this one's root may wire up.
    pub fn child(&self, setup: &str) -> Self {
        Self::held_by(
            &mut self.command("exec unshare --net --mount sleep 600"),
            &self.directory,
            setup,
        )
    }

    fn held_by(command: &mut Command, directory: &Path, setup: &str) -> Self {
        let holder = Process::spawn(command, directory.join("namespace.log"));
        eventually("the namespace is there", || {
            crate::read(format!("/proc/{}/comm", holder.id())) == "sleep\n"
        });
        let namespace = Self {
            holder,
            directory: directory.into(),
        };
        namespace.run(&format!("ip link set lo up\n{setup}"));
        namespace
    }

    pub fn id(&self) -> u32 {
        self.holder.id()
    }

    /// The script finds `namegate` on its path.
    pub fn command(&self, script: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.args([
            "--target",
            &self.id().to_string(),
            "--user",
            "--preserve-credentials",
            "--net",
            "--mount",
        ]);
        command
            .args(["bash", "-ec", &format!("cd \"$0\"\n{script}")])
            .arg(&self.directory);
        command.env("PATH", crate::path_with_binary());
        command
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        run(&mut self.command(script)).ok()
    }

    /// Gives a script the programs of BIND 9.20, which run in this directory. `named` replaces its
    /// shell, so it must come last or go in the background.
    pub fn with_bind(script: &str) -> String {
        let root = crate::provided("NAMEGATE_TRIXIE");
        format!(
            "mountpoint -q {root}/mnt || mount --bind . {root}/mnt
             named() {{ exec chroot {root} env -C /mnt named -n 1 \"$@\"; }}
             tsig-keygen() {{ chroot {root} tsig-keygen \"$@\"; }}
             {script}"
        )
    }

    pub fn spawn_named(&self, config: &str) -> Process {
        let script = Self::with_bind(&format!("named -g -c {config}"));
        let log = self.directory.join(format!("{config}.log"));
        let named = Process::spawn(&mut self.command(&script), log);
        eventually("BIND runs", || named.log().contains(" running\n"));
        named
    }

    pub fn spawn(&self, name: &str, program: &str) -> Process {
        Process::spawn(
            &mut self.command(&format!("exec {program}")),
            self.directory.join(format!("{name}.log")),
        )
    }
}
