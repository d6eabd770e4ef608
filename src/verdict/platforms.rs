//! Known machines: their links, and what others have published of them.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    nvlink_gb_s: BTreeMap<String, f64>,
    platform: Vec<Platform>,
}

/// `results/platforms.toml` explains the fields.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Platform {
    pub name: String,
    #[serde(default)]
    products: Vec<String>,
    pub gpu: String,
    pub gpus: usize,
    pub nvlink_gb_s: f64,
    pub clique_hosts: Option<usize>,
    pub nics: usize,
    pub nic_gbit_s: f64,
    #[serde(default, rename = "figure")]
    pub figures: Vec<Published>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Published {
    pub collective: String,
    pub busbw_gb_s: f64,
    pub hosts: Option<usize>,
    gib: Option<usize>,
    #[serde(default)]
    pub is_pass_mark: bool,
    pub conditions: String,
    pub source: String,
}

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    toml::from_str(include_str!("../../results/platforms.toml")).expect("a test reads the table")
});

pub fn all() -> &'static [Platform] {
    &TABLE.platform
}

pub fn named(name: &str) -> Result<&'static Platform, String> {
    let mut platforms = all().iter();
    let found = platforms.find(|platform| platform.name.eq_ignore_ascii_case(name.trim()));
    found.ok_or_else(|| {
        let names = Vec::from_iter(all().iter().map(|platform| platform.name.as_str()));
        format!("expected one of {}", names.join(", "))
    })
}

pub fn of_product(product: &str) -> Option<&'static Platform> {
    let matches = |start: &String| product.starts_with(start);
    all()
        .iter()
        .find(|platform| platform.products.iter().any(matches))
}

pub fn nvlink_gb_s(gpu: &str) -> Option<f64> {
    let model = gpu.trim_start_matches("NVIDIA ");
    TABLE.nvlink_gb_s.get(model).copied()
}

impl Platform {
    /// By whole words: a GH200 is no H200, nor a GB200 a B200.
    pub fn has_gpu(&self, name: &str) -> bool {
        name.split([' ', '-']).any(|word| word == self.gpu)
    }
}

impl Published {
    pub fn bytes(&self) -> usize {
        self.gib.unwrap_or(8) << 30
    }
}
