# From the top of the checkout:
#   docker build -f deploy/container/Dockerfile --target cpu -t rollcall:0.1.0 .
#   docker build -f deploy/container/Dockerfile --target cuda -t rollcall:0.1.0 .

FROM nvidia/cuda:13.0.1-devel-ubuntu22.04 AS toolkit

FROM debian:12 AS source
COPY scripts/setup /rollcall/scripts/setup
RUN /rollcall/scripts/setup build data package
COPY . /rollcall
WORKDIR /rollcall

FROM source AS build-cpu
RUN scripts/build && deploy/package/bundle /opt/rollcall

FROM source AS build-cuda
COPY --from=toolkit /usr/local/cuda-13.0 /usr/local/cuda
COPY --from=toolkit /usr/include/nccl.h /usr/local/cuda/include/
RUN scripts/build -DROLLCALL_CUDA=REQUIRED && deploy/package/bundle /opt/rollcall

FROM nvidia/cuda:13.0.1-runtime-ubuntu22.04 AS cuda
COPY --from=build-cuda /opt/rollcall /opt/rollcall
COPY --from=source /usr/share/datasets /usr/share/datasets
RUN useradd --uid 10001 --create-home rollcall
ENV PATH=/opt/rollcall/bin:$PATH
USER 10001
WORKDIR /home/rollcall
CMD ["rollcall", "run"]

FROM debian:12-slim AS cpu
COPY --from=build-cpu /opt/rollcall /opt/rollcall
COPY --from=source /usr/share/datasets /usr/share/datasets
RUN useradd --uid 10001 --create-home rollcall
ENV PATH=/opt/rollcall/bin:$PATH
USER 10001
WORKDIR /home/rollcall
CMD ["rollcall", "run"]
