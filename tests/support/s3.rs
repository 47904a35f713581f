//! A real MinIO, from the `PATH` or else from conda-forge.

use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use super::collector::Collector;
use super::hdfs::xml;
use super::{Daemon, fetched, files_in, free_port, http, output, wait_for};

pub const KEY: &str = "lab-key";
pub const SECRET: &str = "lab-secret";

/// It has the bucket `lab`.
pub struct S3 {
    pub daemon: Option<Daemon>,
    pub dir: TempDir,
    pub port: u16,
}

fn program() -> PathBuf {
    let on_path = std::env::split_paths(&std::env::var_os("PATH").unwrap())
        .map(|dir| dir.join("minio"))
        .find(|path| path.exists());
    on_path.unwrap_or_else(|| {
        let install = |dir: &std::path::Path| {
            output(
                Command::new("micromamba")
                    .args(["create", "-qy", "-c", "conda-forge", "minio-server", "-p"])
                    .arg(dir.join("env")),
            );
        };
        fetched("minio", "minio-server", install).join("env/bin/minio")
    })
}

impl S3 {
    pub fn up() -> Self {
        let mut s3 = Self { daemon: None, dir: TempDir::new().unwrap(), port: free_port() };
        s3.start();
        s3.request("PUT", "/lab", &[]);
        s3
    }

    pub fn start(&mut self) {
        self.daemon = None;
        let mut command = Command::new(program());
        command.args(["server", "--address", &format!("127.0.0.1:{}", self.port), "--certs-dir", "certs", "data"]);
        command.envs([
            ("MINIO_ROOT_USER", KEY),
            ("MINIO_ROOT_PASSWORD", SECRET),
            ("MINIO_UPDATE", "off"),
            ("MINIO_BROWSER", "off"),
        ]);
        command.env("MINIO_CALLHOME_ENABLE", "off").env("MINIO_KMS_SECRET_KEY", format!("lab:{}=", "A".repeat(43)));
        self.daemon = Some(Daemon::start(command.current_dir(&self.dir), &self.dir.path().join("log")));
        wait_for("MinIO", || http(self.port, "GET /minio/health/cluster", "").is_some_and(|(status, _)| status == 200));
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// As the root user, through curl.
    pub fn request(&self, method: &str, path: &str, more: &[&str]) -> String {
        let mut curl = Command::new("curl");
        curl.args([
            "-sS",
            "--fail-with-body",
            "--noproxy",
            "*",
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "-u",
            &format!("{KEY}:{SECRET}"),
        ]);
        output(
            curl.args(["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "-X", method]).args(more).arg(self.url() + path),
        )
    }

    /// It finds the server in Hadoop's XML, to which `settings` are added.
    pub fn collector(&self, settings: &str) -> Collector {
        let mut collector = Collector::new();
        let own =
            format!("fs.s3a.endpoint={} fs.s3a.access.key={KEY} fs.s3a.secret.key={SECRET} {settings}", self.url());
        std::fs::write(collector.path("core-site.xml"), xml(&own)).unwrap();
        collector.variables =
            vec![("HADOOP_CONF_DIR", collector.path("").into()), ("AWS_EC2_METADATA_DISABLED", "true".into())];
        collector
    }

    /// At most a thousand.
    pub fn keys(&self, prefix: &str) -> Vec<String> {
        let listing = self.request("GET", &format!("/lab?prefix={prefix}"), &[]);
        assert!(listing.contains("<IsTruncated>false"));
        listing.split("<Key>").skip(1).map(|rest| rest.split_once('<').unwrap().0.to_owned()).collect()
    }

    /// MinIO lists an unfinished upload only by its key, so this looks at its disk. An upload exists for as long as its
    /// `xl.meta` does. A kill during an abort, or a part that arrives during one, can leave parts that no client can reach.
    pub fn unfinished_parts(&self) -> Vec<PathBuf> {
        let is_part = |path: &PathBuf| path.file_name().unwrap().to_string_lossy().starts_with("part.");
        let has_upload = |path: &PathBuf| path.ancestors().nth(2).unwrap().join("xl.meta").exists();
        let files = files_in(&self.dir.path().join("data/.minio.sys/multipart"));
        files.into_iter().filter(is_part).filter(has_upload).collect()
    }
}
