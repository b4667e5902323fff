//! A persistent kernel on a real GPU as the only consumer of a ring.
#![allow(unsafe_code)]

use cudarc::{
    driver::{CudaContext, LaunchConfig, PushKernelArg},
    nvrtc::Ptx,
};

use super::{service::*, *};

const FRAMES: u64 = 3000;
const MAX_FRAMES: u64 = 48;
/// When the kernel ends by itself.
const TIME_LIMIT: Duration = Duration::from_secs(40);

/// Most frames are small, some are empty, and every fiftieth is up to 3 MiB.
fn frame_len(tag: u64) -> u64 {
    let random = tag.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32;
    random % [3 * MIB, 1, 20 * KIB][(tag % 50).min(2) as usize]
}

/// It takes about 25 s, since the stand-in for a NIC adopts its target anew for each write.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_persistent_kernel_consumes_frames() {
    let started = std::time::Instant::now();
    // With `--nocapture`, the last of these lines shows where a run has stalled.
    let announce = |step: &str| eprintln!("{:.1?}: {step}", started.elapsed());
    announce("loading the kernel");
    let context = CudaContext::new(0).unwrap();
    let module = context
        .load_module(Ptx::from_src(include_str!("consume.ptx")))
        .unwrap();
    let consume = module.load_function("consume").unwrap();
    let stream = context.new_stream().unwrap();
    // Each frame's tag is its number.
    let sum = |tag| {
        (1..)
            .zip(frame_bytes(tag, frame_len(tag)))
            .fold(2 * tag, |sum, (weight, byte)| {
                sum + weight * u64::from(byte)
            })
    };
    let expected: Vec<_> = (0..FRAMES).map(sum).collect();
    for (mode, ring_len, path) in [
        (Mode::Auto, 4 * MIB, Path::Tcp),
        (Mode::Auto, 48 * MIB, Path::Tcp),
        (Mode::Auto, 4 * MIB, Path::Pointer),
        (Mode::Auto, 48 * MIB, Path::Pointer),
        (Mode::Staged, 4 * MIB, Path::GpuRing),
        (Mode::Host, 4 * MIB, Path::HostRing),
    ] {
        announce(&format!("opening for {path} and {ring_len} bytes"));
        let gpu = Gpu::builder().budget(32 * MIB).open().unwrap();
        let mut service = Service::on(
            gpu.clone(),
            &Settings {
                mode,
                ..Settings::default()
            },
        );
        let tcp = everywhere::Fabric::Tcp.options();
        if path == Path::Tcp {
            service.server = tcp.serve(&gpu, everywhere::Fabric::Tcp.any_port()).unwrap();
        }
        let address = service.server.address();
        let [buffer, bell, sums] = [ring_len, FrameRing::doorbell_len(MAX_FRAMES), 8 * FRAMES]
            .map(|len| gpu.alloc(len).unwrap());
        sums.fill(.., 0).and_then(|()| sums.flush()).unwrap();
        let ring = FrameRing::builder(&buffer, ..)
            .max_frames(MAX_FRAMES)
            .doorbell(bell.lease(..).unwrap())
            .build()
            .unwrap();

        let mut launch = stream.launch_builder(&consume);
        let nanos = TIME_LIMIT.as_nanos() as u64;
        launch
            .arg(&bell)
            .arg(&MAX_FRAMES)
            .arg(&sums)
            .arg(&FRAMES)
            .arg(&nanos);
        // SAFETY: the arguments are the kernel's, and the buffers are kept until it has ended.
        unsafe {
            launch.launch(LaunchConfig {
                grid_dim: (1, 1, 1),
                block_dim: (1024, 1, 1),
                shared_mem_bytes: 0,
            })
        }
        .unwrap();

        // The sender reconnects twice, and the kernel does not notice.
        let network = service.network.clone();
        for tags in [0..1000, 1000..2000, 2000..FRAMES] {
            announce(&format!("sending frames {tags:?}"));
            let send = || {
                let mut frames = match path {
                    Path::Tcp => tcp
                        .connect_from_host(address)
                        .unwrap()
                        .into_stream(0)
                        .unwrap(),
                    _ => network.frame_sender(0),
                };
                tags.for_each(|tag| {
                    frames
                        .send_bytes(&frame_bytes(tag, frame_len(tag)), tag)
                        .unwrap()
                });
            };
            together(send, || {
                service.accept_stream(&ring);
                loop {
                    match service.next() {
                        Event::Frame { frame, .. } => assert_eq!(frame.path, path),
                        Event::Closed { error: None, .. } => break,
                        other => panic!("{other:?}"),
                    }
                }
            });
        }
        announce("waiting for the kernel, checking and closing");
        stream.synchronize().unwrap();

        let wrong = read(&sums, 0, 8 * FRAMES)
            .as_chunks()
            .0
            .iter()
            .zip(&expected)
            .position(|(found, sum)| *found != sum.to_le_bytes());
        assert_eq!(wrong, None, "by {path}, with a ring of {ring_len} bytes");
        service.check_released();
        assert!(gpu.stats().peak_mapped <= 32 * MIB);
    }
}
