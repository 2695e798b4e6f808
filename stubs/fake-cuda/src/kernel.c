// Runs nccl-stub's kernel from its own source, on the memory behind its job's device addresses.

#include "../../../src/cuda/fold.cu"

u8 *fakeCudaReach(u64 address, u64 len);

u64 fake_job_bytes(void) { return sizeof(Job); }

void fake_run_job(Job *job) {
    job->side = (u64)fakeCudaReach(job->side, sizeof(u32));
    u64 operand_bytes = job->bytes + (job->side_use == READS_OTHER_SIDE ? job->side_bytes : 0);
    u64 output_bytes = job->bytes + (job->side_use == FILLS_SIDE ? job->side_bytes : 0);
    for (u32 index = 0; index < job->operand_count + job->swaps; index++) {
        job->operands[index] = (u64)fakeCudaReach(job->operands[index], operand_bytes);
    }
    for (u32 index = 0; index < job->output_count + job->swaps; index++) {
        job->outputs[index] = (u64)fakeCudaReach(job->outputs[index], output_bytes);
    }
    run(job, 0, PACKET);
}
