//! Pipelines: a shader with values for its constants. They are built on demand, in parallel, and kept.

use crate::error::Doing;
use crate::gpu::Gpu;
use crate::hardware::Feature;
use crate::settings::Settings;
use crate::{cache, lock, spirv};
use ash::vk;
use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::{thread, time::Instant};
use tensorite_base::Result;

/// What a pipeline is built from. It holds types, ranks and sizes of tiles, and no length of a product or a cache.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Variant {
    pub shader: &'static str,
    pub constants: Vec<(&'static str, u32)>,
}

pub(crate) struct Pipelines {
    pub gpu: Arc<Gpu>,
    /// All share it: there are push constants and nothing else.
    pub layout: vk::PipelineLayout,
    built: Mutex<HashMap<Variant, vk::Pipeline>>,
    /// Each is held while its variant is built, so that a second stream waits instead of building it too.
    turns: Mutex<HashMap<Variant, Arc<Mutex<()>>>>,
    shader_folder: Option<PathBuf>,
    /// Builders share it. Reading it takes two calls, between which it must not grow.
    cache: RwLock<vk::PipelineCache>,
    cache_file: Option<PathBuf>,
    is_unsaved: AtomicBool,
}

impl Pipelines {
    pub(crate) fn new(gpu: &Arc<Gpu>, settings: &Settings) -> Result<Self> {
        let device = &gpu.adapter.properties;
        let version = u128::from_be_bytes(device.pipeline_cache_uuid);
        let name = format!("{:04x}-{:04x}-{version:032x}", device.vendor_id, device.device_id);
        let mut own = Self {
            gpu: Arc::clone(gpu),
            layout: vk::PipelineLayout::null(),
            built: Mutex::default(),
            turns: Mutex::default(),
            shader_folder: settings.shaders.clone(),
            cache: RwLock::default(),
            cache_file: settings.cache.as_ref().map(|folder| folder.join(name)),
            is_unsaved: AtomicBool::new(false),
        };
        let size = 4 * (2 + gpu.adapter.hardware.pushed_words) as u32;
        let ranges = [vk::PushConstantRange { stage_flags: vk::ShaderStageFlags::COMPUTE, offset: 0, size }];
        let saved = own.cache_file.as_deref().map(cache::load).unwrap_or_default();
        // SAFETY: the range is within the device's limit, and the bytes are ones that this driver gave.
        unsafe {
            let info = vk::PipelineLayoutCreateInfo::default().push_constant_ranges(&ranges);
            own.layout = gpu.raw.create_pipeline_layout(&info, None).doing("making a pipeline layout")?;
            let info = vk::PipelineCacheCreateInfo::default().initial_data(&saved);
            own.cache = gpu.raw.create_pipeline_cache(&info, None).doing("making a pipeline cache")?.into();
        }
        Ok(own)
    }

    /// The pipeline of each variant, which lives as long as `self`; or else those that are yet to be built.
    pub(crate) fn get<'a>(
        &self,
        variants: impl Iterator<Item = &'a Variant> + Clone,
    ) -> std::result::Result<Vec<vk::Pipeline>, HashSet<&'a Variant>> {
        let built = lock(&self.built);
        let found: Option<_> = variants.clone().map(|variant| built.get(variant).copied()).collect();
        found.ok_or_else(|| variants.filter(|variant| !built.contains_key(variant)).collect())
    }

    pub(crate) fn build_all(&self, variants: HashSet<&Variant>) -> Result<()> {
        let (count, started, queue) = (variants.len(), Instant::now(), Mutex::new(Vec::from_iter(variants)));
        let work = || -> Result<()> {
            loop {
                let Some(variant) = lock(&queue).pop() else { return Ok(()) };
                let turn = Arc::clone(lock(&self.turns).entry(variant.clone()).or_default());
                let _own = lock(&turn);
                if !lock(&self.built).contains_key(variant) {
                    let pipeline = self.build(variant).map_err(|error| error.context(variant.shader))?;
                    lock(&self.built).insert(variant.clone(), pipeline);
                }
            }
        };
        let threads = thread::available_parallelism().map_or(1, |threads| threads.get().min(count));
        thread::scope(|scope| {
            // A thread that cannot start leaves its share to the others. Drivers' compilers recurse deeply.
            let spawn = |_| thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, work);
            let helpers: Vec<_> = (1..threads).flat_map(spawn).collect();
            let own = work();
            let joined = helpers.into_iter().map(|helper| helper.join());
            joined
                .map(|outcome| outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .fold(own, Result::and)
        })?;
        self.is_unsaved.store(true, Relaxed);
        tracing::debug!(count, milliseconds = started.elapsed().as_millis(), "built pipelines");
        Ok(())
    }

    fn build(&self, variant: &Variant) -> Result<vk::Pipeline> {
        tracing::trace!(?variant, "building");
        let (raw, adapter) = (&self.gpu.raw, &self.gpu.adapter);
        let name = [variant.shader, if adapter.hardware.has(Feature::Int64) { ".int64" } else { "" }].concat();
        let (subgroup, pushed) = (adapter.hardware.subgroup as u32, adapter.hardware.pushed_words as u32);
        let values = [&variant.constants[..], &[("SUBGROUP", subgroup), ("PUSHED", pushed)]].concat();
        let words = spirv::load(&name, self.shader_folder.as_deref(), &values, &adapter.float_modes)?;

        let mut size =
            vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default().required_subgroup_size(subgroup);
        let mut stage = vk::PipelineShaderStageCreateInfo::default().stage(vk::ShaderStageFlags::COMPUTE).name(c"main");
        if adapter.has_subgroup_control {
            stage = stage.push_next(&mut size);
        }
        if adapter.has_full_subgroups {
            stage = stage.flags(vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS);
        }
        // SAFETY: the SPIR-V is ours, and a variant is chosen only if the device has what it needs.
        unsafe {
            let info = vk::ShaderModuleCreateInfo::default().code(&words);
            let module = raw.create_shader_module(&info, None).doing("loading a shader")?;
            let info = vk::ComputePipelineCreateInfo::default().stage(stage.module(module)).layout(self.layout);
            let cache = self.cache.read().unwrap_or_else(PoisonError::into_inner);
            let built = self.gpu.while_building(|| raw.create_compute_pipelines(*cache, &[info], None));
            raw.destroy_shader_module(module, None);
            built.map(|pipelines| pipelines[0]).map_err(|(_, status)| status).doing("building a pipeline")
        }
    }

    /// Writes the cache to disk, if there may be more in it. While another stream builds, that is left to it.
    pub(crate) fn save(&self) {
        let Ok(cache) = self.cache.try_write() else { return };
        let Some(path) = self.cache_file.as_ref().filter(|_| self.is_unsaved.swap(false, Relaxed)) else { return };
        // SAFETY: the cache is alive.
        let bytes = unsafe { self.gpu.raw.get_pipeline_cache_data(*cache) }.doing("reading the pipeline cache");
        drop(cache);
        if let Err(error) = bytes.and_then(|bytes| Ok(cache::save(path, &bytes)?)) {
            tracing::debug!("cannot save {}: {error}", path.display());
        }
    }
}

impl Drop for Pipelines {
    fn drop(&mut self) {
        // SAFETY: every stream holds this, and waits for its work. Null handles are ignored.
        self.gpu.release(|raw| unsafe {
            lock(&self.built).values().for_each(|&pipeline| raw.destroy_pipeline(pipeline, None));
            raw.destroy_pipeline_cache(*self.cache.get_mut().unwrap_or_else(PoisonError::into_inner), None);
            raw.destroy_pipeline_layout(self.layout, None);
        });
    }
}
