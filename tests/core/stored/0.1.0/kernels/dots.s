; A thread for each element of the output, two values of K at a time.
;
; kernelpool: 1
; op: gemm
; name: assembly_dots
; origin: kernelpool examples
; version: "1"
; requires: [k % 2 == 0]
; grid: ["cdiv(n, 64)", m]
; block: [64]
; args:
;   - {name: x, type: "*fp32", value: x}
;   - {name: w, type: "*fp32", value: w}
;   - {name: out, type: "*fp32", value: out, padding: 8}
;   - {name: columns, type: u32, value: n}
;   - {name: depth, type: u32, value: k}

.amdgcn_target "amdgcn-amd-amdhsa--gfx942"
.text
.globl dots
.p2align 8
.type dots,@function
dots:
	s_load_dwordx4 s[4:7], s[0:1], 0	; x, w
	s_load_dwordx2 s[8:9], s[0:1], 16	; out
	s_load_dwordx2 s[10:11], s[0:1], 32	; n, k
	v_lshl_add_u32 v0, s2, 6, v0		; the column; s3 is the row
	s_waitcnt lgkmcnt(0)
	v_cmp_gt_u32 vcc, s10, v0
	s_and_saveexec_b64 s[0:1], vcc
	s_mul_i32 s12, s3, s11
	v_mul_lo_u32 v1, v0, s11
	v_lshlrev_b32_e64 v2, 2, s12
	v_lshlrev_b32 v1, 2, v1
	v_mov_b32 v3, 0
next:
	global_load_dwordx2 v[4:5], v2, s[4:5]
	global_load_dwordx2 v[6:7], v1, s[6:7]
	v_add_u32 v1, 8, v1
	v_add_u32 v2, 8, v2
	s_sub_i32 s11, s11, 2
	s_cmp_gt_i32 s11, 0
	s_waitcnt vmcnt(0)
	v_fmac_f32 v3, v4, v6
	v_fmac_f32 v3, v5, v7
	s_cbranch_scc1 next

	s_mul_i32 s12, s3, s10
	v_add_lshl_u32 v0, v0, s12, 2
	global_store_dword v0, v3, s[8:9]
	s_endpgm

.rodata
.p2align 6
.amdhsa_kernel dots
	.amdhsa_user_sgpr_kernarg_segment_ptr 1
	.amdhsa_system_sgpr_workgroup_id_y 1
	.amdhsa_next_free_vgpr 8
	.amdhsa_accum_offset 8
	.amdhsa_next_free_sgpr 13
.end_amdhsa_kernel

.amdgpu_metadata
---
amdhsa.version: [1, 2]
amdhsa.kernels:
  - .name: dots
    .symbol: dots.kd
    .args:
      - {.name: x, .offset: 0, .size: 8, .value_kind: global_buffer, .address_space: global}
      - {.name: w, .offset: 8, .size: 8, .value_kind: global_buffer, .address_space: global}
      - {.name: out, .offset: 16, .size: 8, .value_kind: global_buffer, .address_space: global}
      - {.name: pad, .offset: 24, .size: 8, .value_kind: by_value}
      - {.name: columns, .offset: 32, .size: 4, .value_kind: by_value}
      - {.name: depth, .offset: 36, .size: 4, .value_kind: by_value}
    .kernarg_segment_size: 40
    .kernarg_segment_align: 8
    .group_segment_fixed_size: 0
    .private_segment_fixed_size: 0
    .max_flat_workgroup_size: 64
    .wavefront_size: 64
    .sgpr_count: 19
    .vgpr_count: 8
...
.end_amdgpu_metadata
